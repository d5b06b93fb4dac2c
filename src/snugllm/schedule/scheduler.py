"""Continuous batching under one token budget, first come first served."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from snugllm.schedule.pages import PagePool
from snugllm.schedule.request import Request
from snugllm.spec.messages import Job, Load, Update
from snugllm.spec.plan import Limits
from snugllm.spec.sampling import TokenScore
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    pulled_tokens: int = 0  # prompt tokens that came from a prefill node


class Scheduler:
    """`schedule` may run one step ahead of `complete`.

    A request that ends or is preempted while a step in flight still uses it *drains*: it keeps its slot and
    pages until that step completes.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.counters = Counters()
        self._budget = limits.max_num_batched_tokens
        self._slots = list(reversed(range(limits.max_num_seqs)))
        self._requests: dict[int, Request] = {}
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # oldest first
        self._draining: set[Request] = set()

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def load(self) -> Load:
        counters, held_pages = self.counters, self.pool.size - self.pool.available
        totals = (counters.prompt_tokens, counters.cached_tokens, counters.generated_tokens, counters.preemptions)
        return Load(len(self._running), len(self._waiting), held_pages, *totals, counters.pulled_tokens)

    def add(self, job: Job) -> None:
        self._requests[job.request_id] = request = Request(job)
        self._waiting.append(request)

    def abort(self, request_id: int) -> None:
        """An abort can cross the request's last token on the way, so an unknown id is no error."""
        request = self._requests.get(request_id)
        if request is not None and not request.ended:
            self._end(request)

    def schedule(self, held: Collection[int] = ()) -> Step | None:
        """Running requests that are `held` sit this step out."""
        spans: list[Span] = []
        budget = self._budget
        starved = False
        # Preemption takes from the end of this list, which the loop has not reached.
        for request in self._running:
            if budget == 0 or request.has_all_tokens or request.job.request_id in held:
                continue
            if not self._grow(request):
                starved = True
                continue
            spans.append(self._next_span(request, budget))
            budget -= len(spans[-1].tokens)
        while budget > 0 and not starved and (admitted := self._admit()):
            spans.append(self._next_span(admitted, budget))
            budget -= len(spans[-1].tokens)
        if not spans:
            return None
        self.counters.steps += 1
        return Step(sorted(spans, key=lambda span: len(span.tokens)))

    def withdraw(self, step: Step, requests: Collection[int]) -> Step:
        """The newest step, as it is to be completed if the tokens that it samples for `requests` are of no use."""
        for request_id in requests:
            self._requests[request_id].withdraw()
        return Step([replace(span, samples=False) if span.request_id in requests else span for span in step.spans])

    def complete(self, step: Step, sampled: Sequence[int], scores: Mapping[int, Sequence[TokenScore]]) -> list[Update]:
        """Take the tokens that the oldest step in flight sampled, one a span, and any scores by request."""
        updates = []
        for span, token in zip(step.spans, sampled, strict=True):
            request = self._requests[span.request_id]
            if not request.ended and (update := request.complete(span, token, scores.get(span.request_id, ()))):
                updates.append(update)
                if update.finish_reason:
                    self._end(request)
            self._land(request)
        self.counters.generated_tokens += len(updates)
        return updates

    def _land(self, request: Request) -> None:
        request.steps_in_flight -= 1
        if request in self._draining:
            self._drain(request)

    def _grow(self, request: Request) -> bool:
        """Give a running request room for its next token, preempting younger ones for it."""
        while len(request.pages) * PAGE_SIZE < request.length:
            if pages := self.pool.acquire(cached=(), new=1):
                request.pages += pages
            elif self._draining or request is self._running[-1]:
                return False  # Pages are about to come back, or only older requests hold any.
            else:
                victim = self._running.pop()
                self._waiting.appendleft(victim)
                self._drain(victim)
                self.counters.preemptions += 1
        return True

    def _admit(self) -> Request | None:
        """Start the oldest waiting request, if there is room for all the tokens that it has."""
        if not self._waiting or not self._slots or (request := self._waiting[0]) in self._draining:
            return None
        cached = self._cached(request)
        pages = self.pool.acquire(cached, new=ceil_div(request.length, PAGE_SIZE) - len(cached))
        if pages is None:
            return None
        if request.cached_tokens is None:
            self.counters.prompt_tokens += request.length
            self.counters.cached_tokens += len(cached) * PAGE_SIZE
        request.admit(self._slots.pop(), pages, len(cached))
        self._running.append(self._waiting.popleft())
        return request

    def _cached(self, request: Request) -> list[int]:
        return self.pool.lookup(map(request.digest, range(request.reusable_pages)))

    def _next_span(self, request: Request, budget: int) -> Span:
        span = request.next_span(budget)
        # Each layer writes all of a step's keys before it reads any, so even this step may share the pages.
        self._publish(request)
        return span

    def _publish(self, request: Request) -> None:
        full = min(request.scheduled, len(request.tokens)) // PAGE_SIZE
        for index in range(request.published, full):
            self.pool.publish(request.pages[index], request.digest(index))
        request.published = full

    def _end(self, request: Request) -> None:
        request.ended = True
        (self._running if request in self._running else self._waiting).remove(request)
        self._drain(request)

    def _drain(self, request: Request) -> None:
        if request.steps_in_flight:
            self._draining.add(request)
            return
        self._draining.discard(request)
        if request.pages:
            self._publish(request)
            self.pool.release(request.pages)
            self._slots.append(request.slot)
            request.pages = []
        if request.ended:
            del self._requests[request.job.request_id]
