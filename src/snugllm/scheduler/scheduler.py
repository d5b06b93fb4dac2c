"""Continuous batching under one token budget, with clients taking turns."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from snugllm.scheduler.pages import PagePool
from snugllm.scheduler.request import Request, is_finite
from snugllm.scheduler.waiting import WaitingLines
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Job, Load, Update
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
        self._waiting = WaitingLines()
        self._running: list[Request] = []  # oldest first
        self._shares: Counter[int] = Counter()  # of the running requests, by client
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
        self._waiting.add(request)

    def abort(self, request_id: int) -> None:
        """An abort can cross the request's last token on the way, so an unknown id is no error."""
        request = self._requests.get(request_id)
        if request is not None and not request.ended:
            self._end(request)

    def schedule(self, held: Collection[int] = ()) -> Step | None:
        """Running requests that are `held` sit this step out."""
        self._make_way()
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
        while budget > 0 and not starved and self._may_join(spans) and (admitted := self._admit()):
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
            if not (request.ended or request.is_spoilt):
                update = self._complete_span(request, span, token, scores.get(span.request_id, ()))
                if update:
                    updates.append(update)
                    if update.finish_reason:
                        self._end(request)
            self._land(request)
        return updates

    def _complete_span(self, request: Request, span: Span, token: int, scores: Sequence[TokenScore]) -> Update | None:
        if not is_finite(span, token, scores):
            return self._spoil(request)
        self.counters.generated_tokens += span.samples
        return request.complete(span, token, scores)

    def _spoil(self, request: Request) -> Update | None:
        """Deal with a request whose logits are not finite, and let nobody else find its pages.

        It may be innocent. A NaN spreads to earlier tokens of its span, whose pages may be shared already, and a
        library's kernel may read on into the next prompt of a step. So it gets a second try, alone, before it fails.
        """
        self.pool.retract(request.pages)
        request.is_spoilt = True
        if request.is_suspect:
            return request.fail()
        request.is_suspect = True
        if request in self._running:
            self._preempt(request)
        return None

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
                self._preempt(self._running[-1])
        return True

    def _may_join(self, spans: Sequence[Span]) -> bool:
        """Whether the next waiting request may join these spans. A suspect's prompt shares its steps with no other."""
        request = self._next_waiting() if self._slots else None
        if request is None:
            return False
        for span in reversed(spans):
            if len(span.tokens) > 1:
                return not (request.is_suspect or self._requests[span.request_id].is_suspect)
        return True

    def _make_way(self) -> None:
        """If a client with nothing running finds no room, take some from the client that runs the most requests."""
        if self._draining or len(self._shares) == len(self._running):
            return  # Room is about to come back, or no client has more than one request's.
        request = self._next_waiting()
        if request is None or self._shares[request.job.client]:
            return
        if self._slots and self._has_room(request, self._cached(request)):
            return
        [(client, _)] = self._shares.most_common(1)
        self._preempt(next(each for each in reversed(self._running) if each.job.client == client))

    def _preempt(self, request: Request) -> None:
        self._stop_running(request)
        self._waiting.put_back(request)
        self._drain(request)
        self.counters.preemptions += 1

    def _stop_running(self, request: Request) -> None:
        self._running.remove(request)
        self._shares[request.job.client] -= 1
        if not self._shares[request.job.client]:
            del self._shares[request.job.client]

    def _next_waiting(self) -> Request | None:
        return next(self._waiting.in_turn(self._shares), None)

    def _has_room(self, request: Request, cached: Sequence[int]) -> bool:
        """Whether the pool holds all the tokens that a request has."""
        return self.pool.has_room(cached, new=ceil_div(request.length, PAGE_SIZE) - len(cached))

    def _admit(self) -> Request | None:
        """Start the request whose turn it is, if there is room for it."""
        request = self._next_waiting() if self._slots else None
        if request is None or request in self._draining:
            return None
        cached = self._cached(request)
        if not self._has_room(request, cached):
            return None
        pages = self.pool.acquire(cached, new=ceil_div(request.length, PAGE_SIZE) - len(cached))
        assert pages is not None
        if request.cached_tokens is None:
            self.counters.prompt_tokens += request.length
            self.counters.cached_tokens += len(cached) * PAGE_SIZE
        request.admit(self._slots.pop(), pages, len(cached))
        self._waiting.remove(request)
        self._running.append(request)
        self._shares[request.job.client] += 1
        return request

    def _cached(self, request: Request) -> list[int]:
        return self.pool.lookup(map(request.digest, range(request.reusable_pages)))

    def _next_span(self, request: Request, budget: int) -> Span:
        span = request.next_span(budget)
        # Each layer writes all of a step's keys before it reads any, so even this step may share the pages.
        self._publish(request)
        return span

    def _publish(self, request: Request) -> None:
        if not request.shares_pages:
            return
        full = min(request.scheduled, len(request.tokens)) // PAGE_SIZE
        for index in range(request.published, full):
            self.pool.publish(request.pages[index], request.digest(index))
        request.published = full

    def _end(self, request: Request) -> None:
        request.ended = True
        if request in self._running:
            self._stop_running(request)
        else:
            self._waiting.remove(request)
        self._drain(request)

    def _drain(self, request: Request) -> None:
        if request.steps_in_flight:
            self._draining.add(request)
            return
        self._draining.discard(request)
        request.pending = 0  # The tokens of a spoilt request's last steps never come.
        if request.pages:
            self._publish(request)
            self.pool.release(request.pages)
            self._slots.append(request.slot)
            request.pages = []
        if request.ended:
            del self._requests[request.job.request_id]
