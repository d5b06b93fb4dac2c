"""A step is what the scheduler asks of the device: a list of token spans under one token budget."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from snugllm.spec.copies import Copy
from snugllm.spec.sampling import Sampling, TokenScore
from snugllm.spec.sizes import ceil_div

PAGE_SIZE = 16
"""One page of the KV cache holds this many tokens."""

SHORT_SPAN = PAGE_SIZE
"""Up to this many tokens, latent attention does not expand a span's keys. A full cache hit leaves no more."""

SHORT_STEP = 512
"""Up to this many tokens, a step's attention gains more from staying in a graph than from a library's kernel."""

PENDING = -1
"""This stands for the token last sampled in a span's slot, which the host has not seen yet."""

NO_TOKEN = -1
"""The sampler gives this for a row of logits that holds NaN or has overflowed."""

UNSAMPLED = -2
"""The sampler gives this for a row of logits whose mask is missing."""


def padded_sizes(most: int) -> tuple[int, ...]:
    """Return 1, 2, 3, 4, 6, 8, 12 and so on, up to `most`. Padding to the next of these adds less than half."""
    sizes = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return (*sorted(size for size in sizes if size < most), most)


class History(Struct, frozen=True):
    """The device starts counting for penalties, and looking for drafts, from these tokens of a request."""

    prompt: Sequence[int]
    output: Sequence[int]


class SnapshotAt(Struct, frozen=True):
    """A span fills this snapshot as it passes, with the states that follow the request's first `length` tokens."""

    index: int
    length: int  # more than the span's start, and less than its end


class Span(Struct, frozen=True):
    """A span is some consecutive tokens of one request. The device samples a token to follow them.

    The device knows where a PENDING token goes. The host does not, while a step with drafts is in flight.
    """

    request_id: int
    slot: int  # the request's row in the page table, in the stores per request and in the sampler's state
    start: int  # the position of the first token; all before it are in the cache
    tokens: Sequence[int]
    pages: Sequence[int]  # the request's pages, from `first_page` to the furthest that the span may reach
    sampling: Sampling
    samples: bool  # False inside a prompt, where the sampled token is thrown away
    history: History | None = None
    following: Sequence[int] = ()  # the prompt's next token after each of the first tokens, if those are to be scored
    first_page: int = 0  # The device's page table has the pages before this one, and none of them is written.
    snapshot: SnapshotAt | None = None  # Nothing else in its step reads or writes that one, but for earlier copies.
    next_token: int = NO_TOKEN  # of the prompt, if the span ends inside it
    slack: int = 0  # The span starts later than `start` by as many of these drafts as the step before it accepts.
    draft_limit: int = 0  # No draft takes this position, or a later one.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def page_count(self) -> int:
        """This many of the request's pages hold its tokens, as far as the span may reach."""
        return self.first_page + len(self.pages)

    @property
    def has_mask_or_bias(self) -> bool:
        return self.samples and self.sampling.has_mask_or_bias


class Bucket(NamedTuple):
    """A bucket is a size that steps are padded to. Outside a cut, launches and allocations depend on nothing else.

    A step's spans lie end to end, shortest first, and the padding follows them.
    """

    tokens: int
    rows: int  # the most spans
    has_prompts: bool  # whether a span may have more than one token
    drafts: int = 0  # that follow the token of each span, in a step without prompts

    @classmethod
    def decoding(cls, rows: int, drafts: int = 0) -> "Bucket":
        return cls(tokens=rows * (1 + drafts), rows=rows, has_prompts=False, drafts=drafts)

    @property
    def width(self) -> int:
        """The device samples after this many of each span's last tokens."""
        return 1 + self.drafts

    @property
    def most_prefills(self) -> int:
        return min(self.rows, self.tokens // 2) if self.has_prompts else 0


class StepShape(NamedTuple):
    """A shape has the true sizes of a step, which only the host's own work may look at."""

    decodes: int  # spans of one token
    prefills: int  # longer spans
    tokens: int
    short_spans: int  # those of up to SHORT_SPAN tokens, decodes included
    short_tokens: int
    long_pages: range = range(0)  # where the other spans' pages are, in the list of all spans' pages
    long_sizes: tuple[tuple[int, int], ...] = ()  # the cached and the new tokens of each of those
    scored: range = range(0)  # holds every token inside a span whose follower is to be scored
    drafts: int = 0  # of each span, which count as tokens

    @classmethod
    def decoding(cls, spans: int, drafts: int = 0) -> "StepShape":
        tokens = spans * (1 + drafts)
        return cls(decodes=spans, prefills=0, tokens=tokens, short_spans=spans, short_tokens=tokens, drafts=drafts)

    @property
    def spans(self) -> int:
        return self.decodes + self.prefills

    @property
    def exact_bucket(self) -> Bucket:
        """This bucket holds the step with no padding."""
        return Bucket(tokens=self.tokens, rows=self.spans, has_prompts=self.prefills > 0, drafts=self.drafts)

    @property
    def long_spans(self) -> range:
        return range(self.short_spans, self.spans)

    def is_all_ragged(self, multiple: int) -> bool:
        """Tell whether a ragged kernel that takes lengths in this `multiple` leaves nothing of any prefill."""
        return self.short_spans == self.decodes and not self.pages_before_ragged(multiple)

    def pages_before_ragged(self, multiple: int) -> range:
        """Return the part of `long_pages` that holds all the keys that such a kernel does not read."""
        first = self.long_pages.start
        needed = []
        for cached, new in self.long_sizes:
            before = cached + new % multiple
            if before:
                needed.append(range(first, first + ceil_div(before, PAGE_SIZE)))
            first += ceil_div(cached + new, PAGE_SIZE)
        return range(needed[0].start, needed[-1].stop) if needed else range(0)


class Step(Struct, frozen=True):
    """A step needs nothing from earlier ones but what the device keeps by page and by slot.

    That is the stores, the page table, lengths, pending tokens, penalty counts, and logits whose grammar mask was late.
    No position is computed twice in one slot, since a recurrent state would take its token in twice.
    """

    spans: Sequence[Span]  # shortest first
    copies: Sequence[Copy] = ()  # They come before the spans are computed.
    saves: Sequence[Copy] = ()  # These copies to RAM follow the others, and end before the next step begins.
    only_samples: bool = False  # Its spans were computed earlier, and their slots have kept the logits.
    drafts: int = 0  # The device drafts up to this many tokens after each span, all of which are then PENDING.

    @property
    def width(self) -> int:
        return 1 + self.drafts

    @property
    def shape(self) -> StepShape:
        if self.drafts:
            return StepShape.decoding(len(self.spans), self.drafts)
        short = [span for span in self.spans if len(span.tokens) <= SHORT_SPAN]
        long = self.spans[len(short) :]
        decodes = sum(len(span.tokens) == 1 for span in short)
        short_tokens = sum(len(span.tokens) for span in short)
        short_pages = sum(span.page_count for span in short)
        return StepShape(
            decodes=decodes,
            prefills=len(self.spans) - decodes,
            tokens=short_tokens + sum(len(span.tokens) for span in long),
            short_spans=len(short),
            short_tokens=short_tokens,
            long_pages=range(short_pages, short_pages + sum(span.page_count for span in long)),
            long_sizes=tuple((span.start, len(span.tokens)) for span in long),
            scored=self._scored_tokens(decodes),
        )

    @property
    def scores(self) -> bool:
        return any(span.following or (span.samples and span.sampling.logprobs is not None) for span in self.spans)

    def _scored_tokens(self, decodes: int) -> range:
        """Return the step's tokens from the first prefill that asks for scores to the last."""
        first = decodes
        asking = []
        for span in self.spans[decodes:]:
            if span.following:
                asking.append(range(first, first + len(span.tokens)))
            first += len(span.tokens)
        return range(asking[0].start, asking[-1].stop) if asking else range(0)


class StepResult(NamedTuple):
    """This is what the device made of a step."""

    tokens: Sequence[Sequence[int]]  # for each span: the drafts that it accepted, and then the token that followed
    scores: Mapping[int, Sequence[TokenScore]]  # by request
    drafted: Sequence[int] = ()  # for each span: the drafts that it had
    seconds: float = 0.0  # since the end of the step before it
