"""These classes tie one rank to the others. When any rank ends, all do.

Rank 0 is the `LeadingRank`: it has a link to each of the others, sends them commands and takes their answers. Each
other rank is a `FollowingRank`, with one link, to rank 0. Tensors go through the group, and not over the links.
"""

import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from msgspec import Struct
from torch.distributed import Store  # type: ignore[attr-defined]

from snugllm.engine.ranks.children import Children
from snugllm.engine.ranks.groups import GlooGroup, NcclGroup, RankGroup
from snugllm.engine.ranks.link import Link
from snugllm.engine.ranks.rendezvous import JOINING, accept_followers, open_store, own_address, reach_leader
from snugllm.planner.plan import Plan
from snugllm.spec.commands import PATIENCE, STARTING_PATIENCE, Answer, Arrived, Command, Ending, Report, Reports
from snugllm.spec.errors import EngineDeadError, describe
from snugllm.spec.messages import Failed, Start, Stop, frame
from snugllm.system.interrupts import deferred_interrupts
from snugllm.system.site import Site

Reported = TypeVar("Reported", bound=Report)
Answered = TypeVar("Answered", bound=Answer)


class _AskedToStop(Struct, frozen=True, tag=True):
    """A follower's process was told to stop. It goes on until rank 0 has finished its requests."""


class Ranks(ABC):
    """This is what the leading rank and the following ranks have in common: links, a group and one way to end.

    `on_end` is called once, on any thread. It may end the process, whose main thread may be stuck.
    """

    on_asked_to_stop: Callable[[], None] | None = None
    """Rank 0 calls it, on a link's thread, when another rank has called `ask_to_stop`."""

    _store: Store

    def __init__(self, site: Site, on_end: Callable[[Ending], None] | None = None) -> None:
        self.site = site
        self.address = own_address(site)
        self.group: RankGroup | None = None
        self._on_end = on_end
        self._links: dict[int, Link] = {}
        self._inboxes: dict[int, SimpleQueue[Any]] = {}
        self._children = Children()
        self._ending: Ending | None = None
        self._first_to_end = threading.Lock()  # taken once, and never released

    @abstractmethod
    def join(self) -> None:
        """Find the other ranks that a launcher has started, and open the links."""

    @abstractmethod
    def exchange(self, report: Reported) -> list[Reported]:
        """Give this rank's report, and return every rank's once all have given theirs."""

    def meet(self) -> None:
        """Wait until every rank has come this far."""
        self.exchange(Arrived())

    def connect(self, plan: Plan) -> None:
        """Make the group, if there are other ranks."""
        if not self._links:
            return
        self.meet()
        cause = (
            f"The ranks could not connect in {JOINING.seconds} s. NCCL_DEBUG=INFO shows how far they came, and "
            "NCCL_P2P_DISABLE=1 does without direct links between GPUs."
        )
        time_limit = threading.Timer(JOINING.seconds, self._fail, args=[cause])  # NCCL has none of its own.
        time_limit.start()
        try:
            if plan.gpu and not plan.placement.shares_gpus:  # NCCL refuses ranks that share a GPU.
                self.group = NcclGroup(self._store, self.site, self.address)
            else:
                self.group = GlooGroup(self._store, self.site, self.address)
        finally:
            time_limit.cancel()
        del self._store  # The group keeps it for as long as it is needed.

    def begin(self) -> None:
        """Mark the end of start-up, after which a stall is noticed sooner."""
        self._allow_silence(PATIENCE)
        if self.group:
            self.group.watch(self._fail)

    def ask_to_stop(self) -> None:
        """Ask rank 0, from another rank and on any thread, to end all ranks when it is ready to."""
        self._links[0].send(frame(_AskedToStop()))

    def check(self) -> None:
        """If the ranks have ended, raise an error that says why."""
        ending = self._ending
        if ending is None:
            return
        if not isinstance(ending, Failed):
            raise EngineDeadError("The ranks have been stopped.")
        raise ending.error()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let an exception in this block end every rank. If another rank's end caused it, raise that cause instead."""
        self.check()
        try:
            yield
        except BaseException as error:
            if self.site.ranks > 1:
                self.check()
                cause = describe(error) if isinstance(error, Exception) else "Rank 0 was interrupted."
                if self.site.rank != 0:
                    cause = f"Rank {self.site.rank}: {cause}"
                self._end(Failed.of(error, cause))
            raise
        self.check()

    def _open_links(self, connections: Mapping[int, socket.socket], incoming: Any) -> None:
        """Make a link of each rank's connection. `incoming` is the type of the messages that come from it."""
        for rank, connection in connections.items():
            self._inboxes[rank] = SimpleQueue()
            self._links[rank] = Link(
                connection, incoming | Ending, deliver=partial(self._deliver, rank), lose=partial(self._lose, rank)
            )
        self._allow_silence(STARTING_PATIENCE)
        for link in self._links.values():
            link.open()

    def _allow_silence(self, seconds: int) -> None:
        """Count a rank as stalled after this long a silence.

        On one node, followers do not watch rank 0: under `LLM` it may idle in a debugger, and under `snug serve` the
        server watches it.
        """
        if self.site.rank == 0 or self.site.nodes > 1:
            for link in self._links.values():
                link.patience = seconds

    def _take(self, rank: int) -> Any:
        """Wait for the next message from a rank. This raises if the ranks end first."""
        message = self._inboxes[rank].get()
        self.check()
        return message

    def _deliver(self, rank: int, message: Any) -> None:
        if isinstance(message, Ending):
            self._end(message)
        else:
            self._inboxes[rank].put(message)

    def _lose(self, rank: int, stalled: bool) -> None:
        if self._ending:
            return
        if stalled:
            self._fail(f"Rank {rank} has stalled: it has been silent for {self._links[rank].patience} s.")
        else:
            self._fail(self._children.fate(rank))

    def _fail(self, cause: str) -> None:
        self._end(Failed(cause, bad_input=False))

    def _end(self, ending: Ending) -> None:
        """End every rank. Only the first call counts, since the first cause is the one to report."""
        if not self._first_to_end.acquire(blocking=False):
            return
        self._ending = ending
        for link in self._links.values():
            link.close(frame(ending))
        if self._on_end:
            self._on_end(ending)
        failed = isinstance(ending, Failed)
        group = self.group
        if group and failed:  # Graphs may still hold its collectives, and then aborting takes long.
            threading.Thread(target=group.abort, daemon=True).start()
        elif group:
            group.abort()
        self._children.end(at_once=failed)
        for inbox in self._inboxes.values():
            inbox.put(None)  # This wakes `_take`.


class LeadingRank(Ranks):
    """This is rank 0, which commands the followers. A model on one rank has none."""

    on_answer: Callable[[Answer], None] | None = None
    """If this is set, it takes the followers' answers in place of `gather`, on a link's thread."""

    def join(self, start: Start | None = None) -> None:
        """Wait for the followers, and open a link to each. With `start`, first launch them with that message."""
        self._store, port = open_store(self.site, self.address)
        if start:
            self._children.start(self.site._replace(port=port), start)
        connections = accept_followers(self._store, self.site, self.address, check=self._children.check)
        self._open_links(connections, incoming=Answer | _AskedToStop)

    def tell(self, command: Command) -> None:
        """Send a command to every follower."""
        if self._links:
            framed = frame(command)
            for link in self._links.values():
                link.send(framed)

    def gather(self, kind: type[Answered]) -> list[Answered]:
        """Wait for the next answer of each follower, and return them in the order of their ranks."""
        answers = [self._take(rank) for rank in self._links]
        assert all(isinstance(answer, kind) for answer in answers)
        return answers

    def exchange(self, report: Reported) -> list[Reported]:
        reports = [report, *self.gather(type(report))]
        self.tell(Reports(list(reports)))
        return reports

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Run a step together with the followers.

        Ctrl-C waits for the step's end, since it would leave them inside a collective.
        """
        if self._links:
            with deferred_interrupts(), self.together():
                yield
        else:
            yield

    def close(self) -> None:
        """Stop the followers, and drop the group. No CUDA graph may hold one of its collectives by now."""
        self._end(Stop())
        self._children.end(at_once=True)  # Another thread may have begun to end them, and not finished.
        self.group = None

    def _deliver(self, rank: int, message: Any) -> None:
        if isinstance(message, _AskedToStop):
            if self.on_asked_to_stop:
                self.on_asked_to_stop()
        elif self.on_answer and not isinstance(message, Ending):
            self.on_answer(message)
        else:
            super()._deliver(rank, message)


class FollowingRank(Ranks):
    """This is any rank but 0. It receives rank 0's commands, and answers them."""

    def join(self) -> None:
        self._store, _ = open_store(self.site, self.address)
        connection = reach_leader(self._store, self.site)
        self._open_links({0: connection}, incoming=Command)

    def receive(self) -> Command:
        """Wait for rank 0's next command."""
        return cast(Command, self._take(0))

    def answer(self, answer: Answer) -> None:
        self._links[0].send(frame(answer))

    def exchange(self, report: Reported) -> list[Reported]:
        self.answer(report)
        reports = self.receive()
        assert isinstance(reports, Reports)
        return cast(list[Reported], reports.by_rank)
