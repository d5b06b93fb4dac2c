"""One rank's ties to the others. Rank 0 has a link to each, and when any rank ends, all do."""

import signal
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from msgspec import Struct
from torch.distributed import Store  # type: ignore[attr-defined]

from snugllm.engine.ranks.children import Children
from snugllm.engine.ranks.groups import GlooGroup, Group, NcclGroup
from snugllm.engine.ranks.link import Link
from snugllm.engine.ranks.rendezvous import JOINING, accept_followers, open_store, own_address, reach_leader
from snugllm.planner.plan import Plan
from snugllm.spec.commands import PATIENCE, STARTING_PATIENCE, Answer, Arrived, Command, Ending, Report, Reports
from snugllm.spec.errors import BadInputError, EngineDeadError, describe
from snugllm.spec.messages import Failed, Start, Stop, frame
from snugllm.system.site import Site

Reported = TypeVar("Reported", bound=Report)
Answered = TypeVar("Answered", bound=Answer)


class _AskedToStop(Struct, frozen=True, tag=True):
    """A follower's process was told to stop. It goes on until rank 0 has finished its requests."""


class Ranks(ABC):
    """`on_end` is called once, on any thread. It may end the process, whose main thread may be stuck."""

    on_asked_to_stop: Callable[[], None] | None = None
    """Rank 0 calls it, on a link's thread, when another rank has called `ask_to_stop`."""

    _store: Store

    def __init__(self, site: Site, on_end: Callable[[Ending], None] | None = None) -> None:
        self.site, self.address = site, own_address(site)
        self.group: Group | None = None
        self._on_end = on_end
        self._links: dict[int, Link] = {}
        self._inboxes: dict[int, SimpleQueue[Any]] = {}
        self._children = Children()
        self._ending: Ending | None = None
        self._first = threading.Lock()

    @abstractmethod
    def join(self) -> None:
        """With the others that a launcher has started."""

    @abstractmethod
    def exchange(self, report: Reported) -> list[Reported]:
        """Every rank's, once each has given its own."""

    def meet(self) -> None:
        self.exchange(Arrived())

    def connect(self, plan: Plan) -> None:
        """Make the group. NCCL refuses ranks that share a GPU."""
        if self._links:
            self.meet()
            kind = NcclGroup if plan.gpu and not plan.placement.shares_gpus else GlooGroup
            cause = (
                f"The ranks could not connect in {JOINING.seconds} s. NCCL_DEBUG=INFO shows how far they came, and "
                "NCCL_P2P_DISABLE=1 does without direct links between GPUs."
            )
            (limit := threading.Timer(JOINING.seconds, self._fail, [cause])).start()  # NCCL has none of its own.
            try:
                self.group = kind(self._store, self.site, self.address)
            finally:
                limit.cancel()
            del self._store  # It lasts as long as the group.

    def begin(self) -> None:
        """Start-up is over, so a stall is noticed sooner."""
        self._allow_silence(PATIENCE)
        if self.group:
            self.group.watch(self._fail)

    def ask_to_stop(self) -> None:
        """Ask rank 0, from another rank and on any thread, to end all ranks when it is ready to."""
        self._links[0].send(frame(_AskedToStop()))

    def check(self) -> None:
        if isinstance(ending := self._ending, Failed):
            raise (BadInputError if ending.bad_input else EngineDeadError)(ending.message)
        if ending:
            raise EngineDeadError("The ranks have been stopped.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception here ends every rank. If another's end caused it, that is what is raised."""
        self.check()
        try:
            yield
        except BaseException as error:
            if self.site.ranks > 1:
                self.check()
                cause = describe(error) if isinstance(error, Exception) else "Rank 0 was interrupted."
                prefix = f"Rank {self.site.rank}: " if self.site.rank else ""
                self._end(Failed(prefix + cause, isinstance(error, BadInputError)))
            raise
        self.check()

    def _link(self, connections: Mapping[int, socket.socket], incoming: Any) -> None:
        for rank, connection in connections.items():
            self._inboxes[rank] = SimpleQueue()
            self._links[rank] = Link(
                connection, incoming | Ending, partial(self._deliver, rank), partial(self._lose, rank)
            )
        self._allow_silence(STARTING_PATIENCE)
        for link in self._links.values():
            link.open()

    def _allow_silence(self, seconds: int) -> None:
        """On one node, rank 0 may idle in a debugger under `LLM`, and under `snug serve` the server watches it."""
        if self.site.rank == 0 or self.site.nodes > 1:
            for link in self._links.values():
                link.patience = seconds

    def _take(self, rank: int) -> Any:
        message = self._inboxes[rank].get()
        self.check()
        return message

    def _deliver(self, rank: int, message: Any) -> None:
        if isinstance(message, Ending):
            self._end(message)
        else:
            self._inboxes[rank].put(message)

    def _lose(self, rank: int, stalled: bool) -> None:
        if not self._ending:
            silence = f"Rank {rank} has stalled: it has been silent for {self._links[rank].patience} s."
            self._fail(silence if stalled else self._children.fate(rank))

    def _fail(self, cause: str) -> None:
        self._end(Failed(cause, bad_input=False))

    def _end(self, ending: Ending) -> None:
        """The first cause is the one to report."""
        if not self._first.acquire(blocking=False):
            return
        self._ending = ending
        for link in self._links.values():
            link.close(frame(ending))
        if self._on_end:
            self._on_end(ending)
        failed = isinstance(ending, Failed)
        if (group := self.group) and failed:  # Graphs may still hold its collectives, and then this takes long.
            threading.Thread(target=group.abort, daemon=True).start()
        elif group:
            group.abort()
        self._children.end(at_once=failed)
        for inbox in self._inboxes.values():
            inbox.put(None)


class LeadingRank(Ranks):
    """As rank 0 has them. There may be none."""

    on_answer: Callable[[Answer], None] | None = None
    """If set, it takes answers in place of `gather`, on a link's thread."""

    def join(self, start: Start | None = None) -> None:
        """With `start`, this is their launcher."""
        self._store, port = open_store(self.site, self.address)
        if start:
            self._children.start(self.site._replace(port=port), start)
        self._link(accept_followers(self._store, self.site, self.address, self._children.check), Answer | _AskedToStop)

    def tell(self, command: Command) -> None:
        if self._links:
            framed = frame(command)
            for link in self._links.values():
                link.send(framed)

    def gather(self, kind: type[Answered]) -> list[Answered]:
        answers = list(map(self._take, self._links))
        assert all(isinstance(answer, kind) for answer in answers)
        return answers

    def exchange(self, report: Reported) -> list[Reported]:
        reports = [report, *self.gather(type(report))]
        self.tell(Reports(list(reports)))
        return reports

    def in_step(self) -> AbstractContextManager[None]:
        return self._whole_step() if self._links else nullcontext()

    def close(self) -> None:
        """No graph may hold a collective by now."""
        self._end(Stop())
        self._children.end(at_once=True)  # Another thread may be about that, and not done.
        self.group = None

    @contextmanager
    def _whole_step(self) -> Iterator[None]:
        """Ctrl-C waits for the step's end, since the others would be left inside a collective."""
        handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
        interrupts = []
        if callable(handler):
            signal.signal(signal.SIGINT, lambda *arguments: interrupts.append(arguments))
        try:
            with self.together():
                yield
        finally:
            if callable(handler):
                signal.signal(signal.SIGINT, handler)
                if interrupts:
                    handler(*interrupts[0])

    def _deliver(self, rank: int, message: Any) -> None:
        if isinstance(message, _AskedToStop):
            if self.on_asked_to_stop:
                self.on_asked_to_stop()
        elif self.on_answer and not isinstance(message, Ending):
            self.on_answer(message)
        else:
            super()._deliver(rank, message)


class FollowingRank(Ranks):
    """Rank 0, as each of the others has it."""

    def join(self) -> None:
        self._store, _ = open_store(self.site, self.address)
        self._link({0: reach_leader(self._store, self.site)}, Command)

    def receive(self) -> Command:
        return cast(Command, self._take(0))

    def answer(self, answer: Answer) -> None:
        self._links[0].send(frame(answer))

    def exchange(self, report: Reported) -> list[Reported]:
        self.answer(report)
        reports = self.receive()
        assert isinstance(reports, Reports)
        return cast(list[Reported], reports.by_rank)
