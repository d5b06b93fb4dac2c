"""This interface is all that the scheduler knows of the device's memory.

A page holds what the model keeps of each of its tokens. A slot holds a running request's states, such as a sliding
window's keys. A snapshot is a copy of those states at a page boundary. The cache only counts and names these. Pages
and snapshots that the device evicts may live on in RAM.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from snugllm.scheduler.request import Request, Reservation
from snugllm.spec.copies import Copy, InRamSnapshot, InSnapshot
from snugllm.spec.handover import LeasedPrefix
from snugllm.spec.step import PAGE_SIZE, SnapshotAt


class Hit(NamedTuple):
    """A hit is the longest prefix that a request need not compute. It is valid until the cache changes."""

    pages: Sequence[int | None]  # with None for each that is only in RAM
    # It has no snapshot if the model has no states, the hit is empty, or a pull brings the states.
    snapshot: InSnapshot | InRamSnapshot | None = None
    pages_beyond: Sequence[int | None] = ()  # that match too, but lead to no snapshot

    @property
    def length(self) -> int:
        return len(self.pages) * PAGE_SIZE


class StepCopies(NamedTuple):
    """These are the fields of a `Step` that have the same names."""

    copies: Sequence[Copy]
    saves: Sequence[Copy]


class Cache(Protocol):
    """A request is matched and admitted. For each span it reserves, prepares and commits. Last, it is released.

    The device runs steps in order, a step's copies before its spans, and a layer's writes before its reads. So what is
    committed for a step may be shared at once, even within that step. Only a snapshot that a span fills must wait.
    """

    @property
    def held_pages(self) -> int:
        """This many pages are held by requests or leases."""

    def match(self, request: Request) -> Hit:
        """Find a waiting request's hit, which never includes its last token. This changes nothing."""

    def should_wait(self, request: Request, held: Collection[int]) -> bool:
        """Tell whether a waiting request should let others pass, because what it needs is on its way.

        It never waits for the requests that are `held`.
        """

    def has_room(self, request: Request, spare_pages: int) -> bool:
        """Tell whether a slot is free, with pages for all of a waiting request's tokens and `spare_pages` more.

        Asking again at each step takes a time that does not grow with the request's length.
        """

    def admit(self, request: Request, hit: Hit) -> Reservation:
        """Hold a slot, the hit and pages for the request's other tokens. There must be room."""

    def reserve(self, request: Request, end: int) -> bool:
        """Hold pages for a running request's positions before `end`. If there are too few, hold none and say so."""

    def prepare(self, request: Request) -> None:
        """Order the copies of states that must run before the request's next span, and in the same step."""

    def snapshot_before(self, request: Request, end: int) -> SnapshotAt | None:
        """Return any snapshot that a prepared request's next span is to fill, on its way to `end`."""

    def close_step(self, tokens: int) -> StepCopies:
        """Return the copies that the calls since the last step need, and the saves that this many tokens hide.

        From now on, the snapshots that the step's spans fill are offered to other requests.
        """

    def commit(self, request: Request, length: int) -> None:
        """Offer the request's first `length` tokens to others. No later span of it may write them again."""

    def release(self, request: Request) -> None:
        """Let go of all that an admitted request holds. No step or pull in flight may use it."""

    def retract(self, request: Request) -> None:
        """Let nobody find the pages and snapshots that an admitted request has read or written."""

    def lease(self, request: Request) -> LeasedPrefix:
        """Hold a computed prompt under its job's lease. Nothing writes that prefix until `end_lease`."""

    def end_lease(self, lease: str) -> None:
        """Let go of all that a lease holds."""

    def forget(self) -> None:
        """Empty the prefix cache. Requests and leases keep what they hold."""

    def reset(self, keep: Collection[Request]) -> None:
        """Empty the prefix cache, and release all but the leases and `keep`. Any call may have been cut short."""

    def check(self) -> None:
        """Assert that every page, slot and snapshot is accounted for."""
