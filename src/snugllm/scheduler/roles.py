"""What the scheduler does besides on a prefill node, and on a decode node."""

from collections.abc import Collection, Sequence
from itertools import filterfalse

from msgspec.structs import replace

from snugllm.scheduler.request import Request
from snugllm.scheduler.scheduler import Scheduler
from snugllm.spec.handover import Kept, Pull, Source
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Update
from snugllm.spec.sampling import TokenScore
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step


class PrefillScheduler(Scheduler):
    """A lease is one more holder of a prompt's pages, so it outlives its request."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._kept: list[Kept] = []
        self._leases: dict[str, list[int]] = {}

    def _complete_span(self, request: Request, span: Span, token: int, scores: Sequence[TokenScore]) -> Update | None:
        update = super()._complete_span(request, span, token, scores)
        job = request.job
        if job.lease and update and not update.error and span.end == len(job.prompt):
            self._leases[job.lease] = pages = self.pool.hold(span.pages[: ceil_div(span.end - 1, PAGE_SIZE)])
            self._kept.append(Kept(job.request_id, job.lease, pages))
        return update

    def take_kept(self) -> list[Kept]:
        kept, self._kept = self._kept, []
        return kept

    def release(self, lease: str) -> None:
        self.pool.release(self._leases.pop(lease))


class DecodeScheduler(Scheduler):
    """A pull counts as a step in flight: whatever becomes of its request, the pages are held until it is settled."""

    headroom = 512
    """Tokens that each request must have room to go on for. Room for whole contexts would admit very few."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._pulls: list[Pull] = []
        self._pulling: dict[int, Request] = {}

    def schedule(self, held: Collection[int] = ()) -> Step | None:
        return super().schedule({*held, *self._pulling})

    def take_pulls(self) -> list[Pull]:
        pulls, self._pulls = self._pulls, []
        return pulls

    def settle(self, request_id: int, *, intact: bool) -> None:
        request = self._pulling.pop(request_id)
        if intact:
            self.counters.pulled_tokens += request.length - 1 - request.scheduled
            request.scheduled = request.length - 1
        self._land(request)

    def _admit(self) -> Request | None:
        """Give the next request that can run. Those that pull their pages start on the way."""
        while self._slots and (request := self._next_waiting()):
            source = request.job.source if request.cached_tokens is None else None
            if super()._admit() is None:
                break
            if source is None:
                return request
            self._pull(request, source)
        return None

    def _next_waiting(self) -> Request | None:
        """Pass over the requests whose next page another is pulling."""
        return next(filterfalse(self._awaits_pull, self._waiting.in_turn(self._shares)), None)

    def _awaits_pull(self, request: Request) -> bool:
        if not self._pulling:
            return False
        next_page = len(self._cached(request))
        return any(request.shares_page(other, next_page) for other in self._pulling.values())

    def _has_room(self, request: Request, cached: Sequence[int]) -> bool:
        """For it and all that run to go on, since a preempted request is slow to recompute in small steps."""
        owed = sum(other.pages_for(self.headroom) - len(other.pages) for other in self._running)
        return self.pool.has_room(cached, request.pages_for(self.headroom) - len(cached) + owed)

    def _pull(self, request: Request, source: Source) -> None:
        lacking = slice(request.published, len(source.pages))
        request.steps_in_flight += 1
        self._pulling[request.job.request_id] = request
        source = replace(source, pages=source.pages[lacking])
        self._pulls.append(Pull(request.job.request_id, source, request.pages[lacking]))
