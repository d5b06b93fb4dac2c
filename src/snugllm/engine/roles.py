"""The engines of prefill and decode nodes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from snugllm.engine.loop import Engine
from snugllm.engine.ranks.membership import LeadingRank
from snugllm.engine.runner.base import Runner
from snugllm.engine.transfer.puller import Puller
from snugllm.planner.plan import Plan
from snugllm.scheduler.roles import DecodeScheduler, PrefillScheduler
from snugllm.spec.commands import Answer
from snugllm.spec.handover import Kept, Pulled, Release, Settle
from snugllm.spec.messages import Order, Update

Tell: TypeAlias = Callable[[Kept | Pulled], None]
"""Sends to the server, from any thread."""


class _RoleEngine(Engine):
    """All its requests may be waiting for another node. It is then idle until a message comes."""

    _is_blocked = False

    @property
    def idle(self) -> bool:
        return self._is_blocked or super().idle

    def submit(self, message: Order) -> None:
        self._is_blocked = False
        super().submit(message)

    def step(self) -> list[Update]:
        was_busy = self._in_flight or self.grammars.late()
        updates = super().step()
        self._is_blocked = not (was_busy or self._in_flight)
        return updates


class PrefillEngine(_RoleEngine):
    scheduler: PrefillScheduler

    def __init__(self, plan: Plan, runner: Runner, ranks: LeadingRank, tell: Tell) -> None:
        super().__init__(plan, runner, ranks, PrefillScheduler)
        self._tell = tell

    def submit(self, message: Order) -> None:
        if isinstance(message, Release):
            self.scheduler.release(message.lease)
        super().submit(message)

    def step(self) -> list[Update]:
        updates = super().step()
        for kept in self.scheduler.take_kept():
            self._tell(kept)
        return updates


class DecodeEngine(_RoleEngine):
    scheduler: DecodeScheduler

    def __init__(self, plan: Plan, runner: Runner, ranks: LeadingRank, tell: Tell, lanes: Sequence[Puller]) -> None:
        super().__init__(plan, runner, ranks, DecodeScheduler)
        self._tell, self._lanes = tell, lanes
        self._parts: defaultdict[int, list[Pulled]] = defaultdict(list)
        self._counting = threading.Lock()
        ranks.on_answer = self._count

    def submit(self, message: Order) -> None:
        if isinstance(message, Settle):
            self.scheduler.settle(message.request_id, intact=message.intact)
        super().submit(message)

    def step(self) -> list[Update]:
        updates = super().step()
        for pull in self.scheduler.take_pulls():
            self.ranks.tell(pull)
            self._lanes[pull.source.peer].start(pull, self._count)
        return updates

    def _count(self, part: Answer) -> None:
        """The server hears of a pull once every rank is done with it."""
        assert isinstance(part, Pulled)
        with self._counting:
            (parts := self._parts[part.request_id]).append(part)
            if len(parts) < self.ranks.site.ranks:
                return
            del self._parts[part.request_id]
        size, seconds = sum(each.size for each in parts), max(each.seconds for each in parts)
        self._tell(Pulled(part.request_id, size, seconds, next((each.error for each in parts if each.error), None)))
