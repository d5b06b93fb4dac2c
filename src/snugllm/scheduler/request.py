"""One request's progress through the scheduler."""

import math
import time
from collections.abc import Sequence

from snugllm.scheduler.pages import page_digest, root_digest
from snugllm.spec.messages import FinishReason, Job, Update
from snugllm.spec.sampling import TokenScore
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import NO_TOKEN, PAGE_SIZE, PENDING, History, Span


class Request:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = list(job.prompt)  # all that the host has seen
        self.pending = 0  # tokens that steps in flight will add
        self.steps_in_flight = 0
        self.cached_tokens: int | None = None  # prefix-cache hits at the first admission
        self.ended = False
        self.is_suspect = False  # whether its logits have once been NaN or infinite
        self._arrived = time.monotonic()
        self._queued_seconds = 0.0
        self._digests = [root_digest(job.cache_salt)]  # and then one for each page
        self._prompt_scores: list[TokenScore] = []

        # These start again with each admission.
        self.slot = 0
        self.pages: list[int] = []
        self.scheduled = 0  # positions that are in the cache, or will be after the steps in flight
        self.published = 0  # leading pages that the prefix cache has been offered
        self.is_spoilt = False  # whether the steps in flight build on numbers that are not finite
        self._history_sent = False

    def admit(self, slot: int, pages: list[int], cached_pages: int) -> None:
        self.slot = slot
        self.pages = pages
        self.scheduled = cached_pages * PAGE_SIZE
        self.published = cached_pages
        self.is_spoilt = False
        self._history_sent = False
        if self.cached_tokens is None:
            self.cached_tokens = self.scheduled
            self._queued_seconds = time.monotonic() - self._arrived

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def has_all_tokens(self) -> bool:
        return self.length - len(self.job.prompt) >= self.job.max_tokens

    @property
    def shares_pages(self) -> bool:
        """Whether it takes pages from the prefix cache, and offers its own."""
        return self.job.prefix_caching and not self.is_suspect

    @property
    def reusable_pages(self) -> int:
        """Logits are not cached, so the last token is always computed, and so is any whose follower lacks a score."""
        if not self.shares_pages:
            return 0
        return (len(self._prompt_scores) if self._lacks_scores else self.length - 1) // PAGE_SIZE

    @property
    def _lacks_scores(self) -> bool:
        return self.job.sampling.prompt_logprobs is not None and len(self._prompt_scores) < len(self.job.prompt) - 1

    def digest(self, page: int) -> bytes:
        for missing in range(len(self._digests) - 1, page + 1):
            tokens = self.tokens[missing * PAGE_SIZE : (missing + 1) * PAGE_SIZE]
            self._digests.append(page_digest(self._digests[-1], tokens))
        return self._digests[page + 1]

    def shares_page(self, other: "Request", page: int) -> bool:
        return page < min(self.reusable_pages, other.reusable_pages) and self.digest(page) == other.digest(page)

    def pages_for(self, more: int) -> int:
        """That hold its tokens and `more`, unless it ends sooner."""
        return ceil_div(min(self.length + more, len(self.job.prompt) + self.job.max_tokens), PAGE_SIZE)

    def next_span(self, budget: int) -> Span:
        """Put up to `budget` more tokens in flight."""
        start, end = self.scheduled, min(self.length, self.scheduled + budget)
        samples = end == self.length
        span = Span(
            request_id=self.job.request_id,
            slot=self.slot,
            start=start,
            tokens=[PENDING] if self.pending else self.tokens[start:end],
            pages=self.pages[: (end - 1) // PAGE_SIZE + 1],
            sampling=self.job.sampling,
            samples=samples,
            history=self._history() if samples else None,
            following=self.job.prompt[start + 1 : end + 1] if self._lacks_scores else (),
        )
        self.scheduled = end
        self.pending += samples
        self.steps_in_flight += 1
        return span

    def withdraw(self) -> None:
        """The token that the newest span samples will be thrown away, so its last position is to be run again."""
        self.scheduled -= 1
        self.pending -= 1
        self._history_sent = False  # The device counts that token all the same.

    def complete(self, span: Span, token: int, scores: Sequence[TokenScore]) -> Update | None:
        """Take what the device made of one of its spans."""
        prompt, answer = scores[: len(span.following)], scores[len(span.following) :]
        self._prompt_scores[span.start : span.start + len(prompt)] = prompt
        if not span.samples:
            return None
        is_first = len(self.tokens) == len(self.job.prompt) and self.job.sampling.prompt_logprobs is not None
        self.tokens.append(token)
        self.pending -= 1
        scored = (answer[0] if answer else None, self._prompt_scores if is_first else None)
        reason = self._finish_reason(token)
        return Update(self.job.request_id, token, reason, self.cached_tokens or 0, *scored, self._queued_seconds)

    def fail(self) -> Update:
        """Give the error of a request whose logits are not finite."""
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
        return "length" if len(self.tokens) - len(self.job.prompt) == self.job.max_tokens else None

    def _history(self) -> History | None:
        """The device is told once an admission, and keeps count from then on."""
        if self._history_sent or not self.job.sampling.penalised:
            return None
        self._history_sent = True
        return History(self.job.prompt, self.tokens[len(self.job.prompt) :])


def is_finite(span: Span, token: int, scores: Sequence[TokenScore]) -> bool:
    """Whether all that a request takes from a span came of finite logits."""
    if span.samples and token == NO_TOKEN:
        return False
    return not any(math.isnan(score.logprob) for score in scores)
