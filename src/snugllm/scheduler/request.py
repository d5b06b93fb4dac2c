"""A request keeps one job's progress through the scheduler."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from snugllm.scheduler.digests import page_digest, root_digest
from snugllm.spec.messages import FinishReason, Job, Update
from snugllm.spec.sampling import TokenScore
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import NO_TOKEN, PAGE_SIZE, PENDING, History, SnapshotAt, Span


@dataclass
class Reservation:
    """A request holds this from its admission to its release. Only the cache changes it."""

    slot: int
    pages: list[int]
    published: int = 0  # leading pages that the prefix cache has been offered
    stops: list[int] = field(default_factory=list)  # positions, ascending, where snapshots are to be taken
    to_restore: int | None = None  # the snapshot that its first span starts from
    to_lease: int | None = None  # the snapshot that its lease will hold
    snapshot_digests: list[bytes] = field(default_factory=list)  # of those that it started from or took

    @property
    def snapshots(self) -> list[int]:
        """It holds these snapshots."""
        return [snapshot for snapshot in (self.to_restore, self.to_lease) if snapshot is not None]


class Request:
    """While drafts are in flight, its `length` and `scheduled` count none of them, and `slack` counts them all."""

    def __init__(self, job: Job, *, has_drafter: bool = False) -> None:
        self.job = job
        self.tokens = list(job.prompt)  # all that the host has seen
        self.pending = 0  # tokens that steps in flight will add, at least
        self.slack = 0  # drafts that they may add besides
        self.in_flight = 0  # steps and pulls that use its reservation
        self.cached_tokens: int | None = None  # prefix-cache hits at the first admission
        self.source = job.source  # until it is admitted, since it pulls only once
        self.ended = False
        self.is_suspect = False  # whether its logits have once been NaN or infinite
        self._needs_history = has_drafter or job.sampling.penalised
        self._arrived = time.monotonic()
        self._queued_seconds = 0.0
        self._digests = [root_digest(job.cache_salt)]  # and then one for each page
        self._prompt_scores: list[TokenScore] = []

        # These start again with each admission.
        self.reservation: Reservation | None = None
        self.scheduled = 0  # positions that are in the cache, or will be after the steps in flight
        self.is_spoilt = False  # whether the steps in flight build on numbers that are not finite
        self.unsampled: Span | None = None  # its last position, while the logits of that wait for a grammar mask
        self._pages_sent = 0  # leading pages that the device's page table has
        self._decodes_from: int | None = None  # the position of the first token that the device has sampled

    def admit(self, reservation: Reservation, cached_tokens: int) -> None:
        self.source = None
        self.reservation = reservation
        self.scheduled = cached_tokens
        self.is_spoilt = False
        self.unsampled = None
        self._pages_sent = 0
        self._decodes_from = None
        if self.cached_tokens is None:
            self.cached_tokens = cached_tokens
            self._queued_seconds = time.monotonic() - self._arrived

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    def reach(self, drafts: int = 0) -> int:
        """Return the position before which all its tokens lie, with this many more drafts."""
        return min(self.length + self.slack + drafts, self._longest)

    @property
    def _longest(self) -> int:
        return len(self.job.prompt) + self.job.max_tokens

    @property
    def computed(self) -> int:
        """The host knows this many tokens whose positions have been scheduled."""
        return min(self.scheduled, len(self.tokens))

    @property
    def is_in_prompt(self) -> bool:
        """It has more than one token still to schedule. After a preemption, its answer so far counts as prompt."""
        return self.length - self.scheduled > 1

    @property
    def has_all_tokens(self) -> bool:
        return self.length - len(self.job.prompt) >= self.job.max_tokens

    @property
    def awaits_lease(self) -> bool:
        """Its prompt is to be leased to a decode node, and has not been computed yet."""
        return bool(self.job.lease) and len(self.tokens) == len(self.job.prompt)

    @property
    def remote_length(self) -> int:
        """A pull will bring the request up to this position when it is admitted."""
        return self.source.prefix.length if self.source else 0

    @property
    def shares_pages(self) -> bool:
        """It takes pages and snapshots from the prefix cache, and offers its own."""
        return self.job.prefix_caching and not self.is_suspect

    @property
    def reusable_pages(self) -> int:
        """Logits are not cached, so the last token is always computed, and so is any whose follower lacks a score."""
        if not self.shares_pages:
            return 0
        if self._lacks_scores:
            return len(self._prompt_scores) // PAGE_SIZE
        return (self.length - 1) // PAGE_SIZE

    @property
    def _lacks_scores(self) -> bool:
        return self.job.sampling.prompt_logprobs is not None and len(self._prompt_scores) < len(self.job.prompt) - 1

    def digest(self, page: int) -> bytes:
        for missing in range(len(self._digests) - 1, page + 1):
            tokens = self.tokens[missing * PAGE_SIZE : (missing + 1) * PAGE_SIZE]
            self._digests.append(page_digest(self._digests[-1], tokens))
        return self._digests[page + 1]

    def shares_page(self, other: "Request", page: int) -> bool:
        """Tell whether this request could take from the other all its pages up to this one."""
        if page >= self.reusable_pages or not other.shares_pages or (page + 1) * PAGE_SIZE >= other.length:
            return False
        return self.digest(page) == other.digest(page)

    def pages_to_grow(self, tokens: int) -> int:
        """Return the further pages that it needs to go on for `tokens`, or to its end if that is sooner."""
        end = min(self.length + tokens, self._longest)
        pages = len(self.reservation.pages) if self.reservation else ceil_div(self.length, PAGE_SIZE)
        return ceil_div(end, PAGE_SIZE) - pages

    def next_end(self, budget: int) -> int:
        """Return where a span of up to `budget` more tokens would end. It can take only one snapshot as it passes."""
        assert self.reservation
        return min(self.length, self.scheduled + budget, *self.reservation.stops[1:])

    def next_span(self, end: int, snapshot: SnapshotAt | None) -> Span:
        """Put the tokens before `end` in flight."""
        reservation = self.reservation
        assert reservation
        start = self.scheduled
        samples = end == self.length
        first_page = min(self._pages_sent, start // PAGE_SIZE)
        self._pages_sent = ceil_div(self.reach() if samples else end, PAGE_SIZE)
        span = Span(
            request_id=self.job.request_id,
            slot=reservation.slot,
            start=start,
            tokens=[PENDING] if self.pending else self.tokens[start:end],
            first_page=first_page,
            pages=reservation.pages[first_page : self._pages_sent],
            sampling=self.job.sampling,
            samples=samples,
            history=self._history() if samples else None,
            following=self.job.prompt[start + 1 : end + 1] if self._lacks_scores else (),
            snapshot=snapshot,
            next_token=NO_TOKEN if samples else self.tokens[end],
            slack=self.slack,
        )
        if samples and self._decodes_from is None:
            self._decodes_from = end
        self.scheduled = end
        self.pending += samples
        self.in_flight += 1
        return span

    def may_draft(self, span: Span) -> bool:
        """Tell whether the device has sampled this span's token. A rejected draft could spread NaN to a suspect."""
        return self._decodes_from is not None and span.start >= self._decodes_from and not self.is_suspect

    def draft_reach(self, drafts: int) -> int:
        """Return how far its newest span reaches with these drafts. The token that it samples needs no place yet."""
        return self.reach(drafts - 1)

    def with_drafts(self, span: Span, drafts: int) -> Span:
        """Put drafts in flight, after its newest span. Their pages have been reserved."""
        assert self.reservation
        self._pages_sent = ceil_div(self.draft_reach(drafts), PAGE_SIZE)
        self.slack += drafts
        pages = self.reservation.pages[span.first_page : self._pages_sent]
        return replace(span, tokens=[PENDING], pages=pages, draft_limit=self._longest - 1)

    def locate(self, span: Span) -> Span:
        """Return its newest span with its true start, once the steps before it are complete."""
        return replace(span, start=self.scheduled - 1, slack=0) if span.slack else span

    def postpone(self, span: Span) -> None:
        """Throw away what its newest span samples, which has been located. The device keeps the first logits."""
        last = span.tokens[-1:]
        self.unsampled = replace(span, start=span.end - 1, tokens=last, history=None, following=(), snapshot=None)
        self.pending -= 1

    def resume(self) -> Span:
        """Put the token that was postponed in flight."""
        span = self.unsampled
        assert span
        self.unsampled = None
        self.pending += 1
        self.in_flight += 1
        return span

    def complete(self, span: Span, tokens: Sequence[int], scores: Sequence[TokenScore]) -> list[Update]:
        """Take what the device made of one of its spans. Tokens after the answer's end are dropped."""
        prompt_scores = scores[: len(span.following)]
        answer_scores = scores[len(span.following) :]
        self._prompt_scores[span.start : span.start + len(prompt_scores)] = prompt_scores
        if not span.samples:
            return []
        self.pending -= 1
        self.scheduled += len(tokens) - 1
        updates = []
        for index, token in enumerate(tokens):
            updates.append(self._take(token, answer_scores[index] if answer_scores else None))
            if updates[-1].finish_reason:
                break
        return updates

    def _take(self, token: int, score: TokenScore | None) -> Update:
        is_first = len(self.tokens) == len(self.job.prompt)
        is_scored = self.job.sampling.prompt_logprobs is not None
        self.tokens.append(token)
        return Update(
            request_id=self.job.request_id,
            token=token,
            finish_reason=self._finish_reason(token),
            cached_tokens=self.cached_tokens or 0,
            score=score,
            prompt_scores=self._prompt_scores if is_first and is_scored else None,
            queued_seconds=self._queued_seconds,
        )

    def fail(self) -> Update:
        """Return the error of a request whose logits are not finite."""
        cause = (
            f"The model's logits are NaN or infinite, at token {len(self.tokens) - len(self.job.prompt) + 1} of the "
            "answer. If Snug runs in float16, activations may have overflowed: start it with --dtype bfloat16. "
            "Otherwise, check that the checkpoint is intact."
        )
        return Update(
            self.job.request_id, token=0, finish_reason="error", cached_tokens=0, error=cause, not_finite=True
        )

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self.job.stop_token_ids:
            return "stop"
        if len(self.tokens) - len(self.job.prompt) == self.job.max_tokens:
            return "length"
        return None

    def _history(self) -> History | None:
        """Return the tokens so far. The device is told once an admission, and then keeps track."""
        if self._decodes_from is not None or not self._needs_history:
            return None
        return History(prompt=self.job.prompt, output=self.tokens[len(self.job.prompt) :])


def is_finite(span: Span, tokens: Sequence[int], scores: Sequence[TokenScore]) -> bool:
    """Tell whether all that a request takes from a span came of finite logits."""
    if span.samples and NO_TOKEN in tokens:
        return False
    return not any(math.isnan(score.logprob) for score in scores)
