"""The scheduler batches requests continuously under one token budget, with clients taking turns."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from snugllm.scheduler.cache import Cache
from snugllm.scheduler.drafting import Decodes, DraftPolicy
from snugllm.scheduler.prefix_cache import PrefixCache
from snugllm.scheduler.pulls import OpenPull
from snugllm.scheduler.request import Request, is_finite
from snugllm.scheduler.waiting import WaitingLines
from snugllm.spec.handover import Leased, Pull
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Job, Load, Update
from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Span, Step, StepResult

DECODE_HEADROOM = 512
"""A decode node is slow to recompute a preempted request, but room for whole contexts would admit very few."""


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    pulled_tokens: int = 0  # prompt tokens that came from a prefill node
    drafted_rows: int = 0  # decodes that had any drafts
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # for a row's first draft, its second, and so on

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    def count_drafts(self, drafted: Sequence[int], accepted: Sequence[int]) -> None:
        """Add a step, given the drafts that each of its rows had and accepted."""
        self.drafted_rows += sum(count > 0 for count in drafted)
        self.draft_tokens += sum(drafted)
        self.accepted_by_position = tuple(
            total + sum(count > position for count in accepted)
            for position, total in enumerate(self.accepted_by_position)
        )


class Scheduler:
    """`schedule` may run one step ahead of `complete`.

    A request that ends or is preempted while a step or a pull in flight still uses it *drains*: it keeps its slot and
    pages until that is over.
    """

    def __init__(self, limits: Limits, headroom: int = 0) -> None:
        """With `headroom`, a request is admitted only if it and all that run have room for that many more tokens."""
        self.cache: Cache = PrefixCache(limits)
        self.counters = Counters(accepted_by_position=(0,) * limits.drafts)
        self.draft_policy = DraftPolicy(limits) if limits.drafts else None
        self.outbox: list[Leased | Pull] = []  # The engine passes these on after each step.
        self._budget = limits.max_num_batched_tokens
        self._headroom = headroom
        self._has_states = limits.has_states
        self._requests: dict[int, Request] = {}
        self._waiting = WaitingLines()
        self._running: list[Request] = []  # oldest first
        self._shares: Counter[int] = Counter()  # of the running requests, by client
        self._draining: set[Request] = set()
        self._pulls: dict[int, OpenPull] = {}  # by request

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            held_pages=self.cache.held_pages,
            prompt_tokens=self.counters.prompt_tokens,
            cached_tokens=self.counters.cached_tokens,
            generated_tokens=self.counters.generated_tokens,
            preemptions=self.counters.preemptions,
            pulled_tokens=self.counters.pulled_tokens,
            drafted_rows=self.counters.drafted_rows,
            draft_tokens=self.counters.draft_tokens,
            accepted_by_position=self.counters.accepted_by_position,
        )

    def add(self, job: Job) -> None:
        request = Request(job, has_drafter=self.draft_policy is not None)
        self._requests[job.request_id] = request
        self._waiting.add(request)

    def abort(self, request_id: int) -> None:
        """End a request. An abort can cross the request's last token on the way, so an unknown id is no error."""
        request = self._requests.get(request_id)
        if request is not None and not request.ended:
            self._end(request)

    def reset(self) -> None:
        """Forget all requests and the prefix cache. Leases stay, and pulls drain, since other nodes have a part."""
        self._requests = {request_id: pull.request for request_id, pull in self._pulls.items()}
        self._waiting = WaitingLines()
        self._running.clear()
        self._shares.clear()
        self._draining = set(self._requests.values())
        for request in self._draining:
            request.ended = True
        self.cache.reset(keep=self._draining)

    def schedule(self, held: Collection[int] = ()) -> Step | None:
        """Choose the next step. Running requests that are `held` sit it out.

        Tokens that were postponed, and are held no more, come first. They have a short step of their own.
        """
        resumed = [each.resume() for each in self._running if each.unsampled and each.job.request_id not in held]
        if resumed:
            return Step(resumed, only_samples=True)
        self._make_way(held)
        spans: list[Span] = []
        budget = self._budget
        starved = False
        # Preemption takes from the end of this list, which the loop has not reached.
        for request in self._running:
            request_id = request.job.request_id
            if budget == 0 or request.has_all_tokens or request_id in held or request_id in self._pulls:
                continue
            if request.is_in_prompt and not self._may_join(request, spans):
                continue
            if self._grow(request):
                budget -= self._add_span(request, budget, spans)
            else:
                starved = True
        while budget > 0 and not starved:
            waiting = self._next_waiting(held)
            if waiting is None or waiting in self._draining:
                break
            if not (self._may_join(waiting, spans) and self._has_room(waiting)):
                break
            self._admit(waiting)
            if waiting.job.request_id not in self._pulls:
                budget -= self._add_span(waiting, budget, spans)
        if not spans:
            return None
        self.counters.steps += 1
        step = self._with_drafts(Step(sorted(spans, key=lambda span: len(span.tokens))))
        copies, saves = self.cache.close_step(tokens=self._budget - budget)
        return replace(step, copies=copies, saves=saves)

    def locate(self, step: Step) -> Step:
        """Return the newest step with its spans' true starts. The step before it must be complete."""
        return replace(step, spans=[self._requests[span.request_id].locate(span) for span in step.spans])

    def postpone(self, step: Step, requests: Collection[int]) -> Step:
        """Leave the tokens that the newest step samples for `requests` until later, and return the step to complete."""
        for span in step.spans:
            if span.request_id in requests:
                self._requests[span.request_id].postpone(span)
        spans = [replace(span, samples=False) if span.request_id in requests else span for span in step.spans]
        return replace(step, spans=spans)

    def complete(self, step: Step, result: StepResult) -> list[Update]:
        """Take what the device made of the oldest step in flight."""
        self._learn_from(step, result)
        updates = []
        for span, tokens in zip(step.spans, result.tokens, strict=True):
            request = self._requests[span.request_id]
            if not (request.ended or request.is_spoilt):
                own = self._complete_span(request, span, tokens, result.scores.get(span.request_id, ()))
                updates += own
                if own and own[-1].finish_reason:
                    self._end(request)
            self._land(request, step.drafts)
        return updates

    def settle(self, request_id: int, *, intact: bool) -> None:
        """Let a request go on after its pull. If that was not `intact`, it computes what it lacks."""
        pull = self._pulls.pop(request_id)
        request = pull.request
        if intact:
            self.counters.pulled_tokens += pull.end - request.scheduled
            request.scheduled = pull.end
        elif pull.brings_states and request in self._running:
            self._put_back(request)  # Its hit is of no use without them, so it has to be matched again.
        self._land(request)

    def _add_span(self, request: Request, budget: int, spans: list[Span]) -> int:
        """Add a request's next span to a step, and return the span's length."""
        self.cache.prepare(request)
        end = request.next_end(budget)
        span = request.next_span(end, self.cache.snapshot_before(request, end))
        spans.append(span)
        self.cache.commit(request, request.computed)
        return len(span.tokens)

    def _with_drafts(self, step: Step) -> Step:
        """Give a step of decodes the drafts that pay, if pages are free for them. No request is preempted for those."""
        if self.draft_policy is None or not self._may_draft(step):
            return step
        drafts = self.draft_policy.choose(Decodes.of(step.spans))
        requests = [self._requests[span.request_id] for span in step.spans]
        if not (drafts and all(self.cache.reserve(each, each.draft_reach(drafts)) for each in requests)):
            return step
        spans = [request.with_drafts(span, drafts) for request, span in zip(requests, step.spans, strict=True)]
        return replace(step, spans=spans, drafts=drafts)

    def _may_draft(self, step: Step) -> bool:
        return not step.only_samples and all(self._requests[span.request_id].may_draft(span) for span in step.spans)

    def _learn_from(self, step: Step, result: StepResult) -> None:
        if self.draft_policy is None or not (step.drafts or self._may_draft(step)):
            return
        accepted = [max(len(tokens) - 1, 0) for tokens in result.tokens]
        self.draft_policy.record(Decodes.of(step.spans), step.drafts, accepted, result.seconds)
        if step.drafts:
            self.counters.count_drafts(result.drafted, accepted)

    def _complete_span(
        self, request: Request, span: Span, tokens: Sequence[int], scores: Sequence[TokenScore]
    ) -> list[Update]:
        if not is_finite(span, tokens, scores):
            return self._spoil(request)
        if span.samples and request.awaits_lease:
            self.outbox.append(Leased(span.request_id, request.job.lease, self.cache.lease(request)))
        updates = request.complete(span, tokens, scores)
        self.counters.generated_tokens += len(updates)
        return updates

    def _spoil(self, request: Request) -> list[Update]:
        """Deal with a request whose logits are not finite, and let nobody else find its pages and snapshots.

        It may be innocent. A NaN spreads to earlier tokens of its span, whose pages may be shared already, and a
        library's kernel may read on into the next prompt of a step. So it gets a second try, alone, before it fails.
        """
        self.cache.retract(request)
        request.is_spoilt = True
        if request.is_suspect:
            return [request.fail()]
        request.is_suspect = True
        if request in self._running:
            self._preempt(request)
        return []

    def _may_join(self, request: Request, spans: Sequence[Span]) -> bool:
        """Tell whether a request's prompt may join these spans. A suspect's prompt shares its steps with no other."""
        for span in reversed(spans):
            if len(span.tokens) > 1:
                return not (request.is_suspect or self._requests[span.request_id].is_suspect)
        return True

    def _next_waiting(self, held: Collection[int]) -> Request | None:
        """Return the request whose turn it is. Those whose prefix is on its way let the others pass."""
        for request in self._waiting.in_turn(self._shares):
            is_being_pulled = any(pull.serves(request) for pull in self._pulls.values())
            if not (is_being_pulled or self.cache.should_wait(request, held)):
                return request
        return None

    def _has_room(self, request: Request) -> bool:
        spare_pages = 0
        if self._headroom:
            spare_pages = sum(each.pages_to_grow(self._headroom) for each in (request, *self._running))
        return self.cache.has_room(request, spare_pages)

    def _admit(self, request: Request) -> None:
        hit = self.cache.match(request)
        reservation = self.cache.admit(request, hit)
        if request.cached_tokens is None:
            self.counters.prompt_tokens += request.length
            self.counters.cached_tokens += hit.length
        if request.source:
            pull = OpenPull.plan(request, reservation, hit, request.source)
            self._pulls[request.job.request_id] = pull
            self.outbox.append(pull.order)
            request.in_flight += 1
        request.admit(reservation, hit.length)
        self._waiting.remove(request)
        self._running.append(request)
        self._shares[request.job.client] += 1

    def _grow(self, request: Request) -> bool:
        """Give a running request room for its next token, preempting younger ones for it."""
        while not self.cache.reserve(request, request.reach()):
            if self._draining or request is self._running[-1]:
                return False  # Pages are about to come back, or only older requests hold any.
            if request.slack:
                return False  # It needs the page only if drafts in flight are accepted, which the next step will know.
            self._preempt(self._running[-1])
        return True

    def _make_way(self, held: Collection[int]) -> None:
        """If a client with nothing running finds no room, take some from the client that runs the most requests."""
        if self._draining or len(self._shares) == len(self._running):
            return  # Room is about to come back, or no client has more than one request's.
        request = self._next_waiting(held)
        if request is None or self._shares[request.job.client] or self._has_room(request):
            return
        [(client, _)] = self._shares.most_common(1)
        youngest = next(each for each in reversed(self._running) if each.job.client == client)
        if self._has_states and youngest.is_in_prompt:
            return  # It would lose all that it has computed, and might never reach its end.
        self._preempt(youngest)

    def _preempt(self, request: Request) -> None:
        self._put_back(request)
        self.counters.preemptions += 1

    def _put_back(self, request: Request) -> None:
        self._stop_running(request)
        self._waiting.put_back(request)
        self._drain(request)

    def _stop_running(self, request: Request) -> None:
        self._running.remove(request)
        self._shares[request.job.client] -= 1
        if not self._shares[request.job.client]:
            del self._shares[request.job.client]

    def _end(self, request: Request) -> None:
        request.ended = True
        if request in self._running:
            self._stop_running(request)
        else:
            self._waiting.remove(request)
        self._drain(request)

    def _land(self, request: Request, drafts: int = 0) -> None:
        request.slack -= drafts
        request.in_flight -= 1
        if request in self._draining:
            self._drain(request)

    def _drain(self, request: Request) -> None:
        if request.in_flight:
            self._draining.add(request)
            return
        self._draining.discard(request)
        request.pending = 0  # The tokens of a spoilt request's last steps never come.
        if request.reservation:
            self.cache.commit(request, request.computed)
            self.cache.release(request)
            request.reservation = None
        if request.ended:
            del self._requests[request.job.request_id]
