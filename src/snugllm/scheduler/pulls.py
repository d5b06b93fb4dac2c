"""A request may wait for copies that run beside the steps, as those from another node do."""

from typing import NamedTuple

from snugllm.scheduler.cache import Hit
from snugllm.scheduler.request import Request, Reservation
from snugllm.spec.copies import Copy, InPages, InSlot, InSnapshot
from snugllm.spec.handover import Pull, RemotePrefix


class OpenPull(NamedTuple):
    """A pull is open from its request's admission until it is settled."""

    request: Request
    order: Pull
    first_page: int  # the first that the request's hit lacks
    end: int  # the position that it brings the request to

    @classmethod
    def plan(cls, request: Request, reservation: Reservation, hit: Hit, source: RemotePrefix) -> "OpenPull":
        """Order the copies of all that a remote prefix has beyond the hit. There may be none."""
        prefix = source.prefix
        lacking = slice(len(hit.pages), len(prefix.pages))
        copies = []
        if prefix.pages[lacking]:
            copies.append(Copy(source=InPages(prefix.pages[lacking]), target=InPages(reservation.pages[lacking])))
        if prefix.snapshot is not None and hit.snapshot is None:
            copies.append(Copy(source=InSnapshot(prefix.snapshot), target=InSlot(reservation.slot)))
        order = Pull(request_id=request.job.request_id, peer=source.peer, memories=source.memories, copies=copies)
        return cls(request, order, first_page=len(hit.pages), end=max(hit.length, prefix.length))

    @property
    def brings_states(self) -> bool:
        return any(isinstance(copy.target, InSlot) for copy in self.order.copies)

    def serves(self, request: Request) -> bool:
        """Tell whether it brings a page that a waiting request has too."""
        return request.shares_page(self.request, self.first_page)
