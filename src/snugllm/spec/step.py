"""What the scheduler asks of the device: a list of token spans under one token budget."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div

PAGE_SIZE = 16
"""Tokens in one page of the KV cache."""

SHORT_SPAN = PAGE_SIZE
"""Up to this many tokens, latent attention does not expand a span's keys. A full cache hit leaves no more."""

SHORT_STEP = 512
"""Up to this many tokens, a step with prompts may have a graph."""

PENDING = -1
"""Stands for the token last sampled in a span's slot, which the host has not seen yet."""

NO_TOKEN = -1
"""The sampler gives this for a row of logits that holds NaN or has overflowed."""


class History(Struct, frozen=True):
    """A request's tokens so far, from which the device starts counting for penalties."""

    prompt: Sequence[int]
    output: Sequence[int]


class Span(Struct, frozen=True):
    """Consecutive tokens of one request. The device samples a token to follow them."""

    request_id: int
    slot: int  # the request's row in the sampler's state
    start: int  # position of the first token; all before it are in the cache
    tokens: Sequence[int]
    pages: Sequence[int]  # the request's pages in order, up to the span's end
    sampling: Sampling
    samples: bool  # False inside a prompt, where the sampled token is thrown away
    history: History | None = None
    following: Sequence[int] = ()  # the prompt's next token after each of the first tokens, if those are to be scored

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def steered(self) -> bool:
        return self.samples and self.sampling.steered


class StepShape(NamedTuple):
    """All that launches and allocations may depend on."""

    decodes: int  # spans of one token
    prefills: int  # longer spans
    tokens: int
    short_spans: int  # those of up to SHORT_SPAN tokens, decodes included
    short_tokens: int
    long_pages: range = range(0)  # where the other spans' pages are, in the list of all spans' pages
    long_sizes: tuple[tuple[int, int], ...] = ()  # the cached and the new tokens of each of those
    scored: range = range(0)  # holds every token inside a span whose follower is to be scored
    padded: bool = False  # whether tokens may follow the last span

    @classmethod
    def decoding(cls, spans: int) -> "StepShape":
        return cls(spans, 0, spans, spans, spans)

    @property
    def spans(self) -> int:
        return self.decodes + self.prefills

    @property
    def long_spans(self) -> range:
        return range(self.short_spans, self.spans)

    def all_squares(self, granule: int) -> bool:
        """Whether each prefill is whole granules of a long span, with nothing cached."""
        return self.short_spans == self.decodes and not self.pages_before_squares(granule)

    def pages_before_squares(self, granule: int) -> range:
        """The part of `long_pages` that holds all the keys that are in no square."""
        first, needed = self.long_pages.start, []
        for cached, new in self.long_sizes:
            if before := cached + new % granule:
                needed += [first, first + ceil_div(before, PAGE_SIZE)]
            first += ceil_div(cached + new, PAGE_SIZE)
        return range(needed[0], needed[-1]) if needed else range(0)


class Step(Struct, frozen=True):
    """A step needs nothing from earlier ones but the cache, pending tokens and penalty counts."""

    spans: Sequence[Span]  # shortest first

    @property
    def shape(self) -> StepShape:
        lengths = [len(span.tokens) for span in self.spans]
        decodes, short = lengths.count(1), bisect_right(lengths, SHORT_SPAN)
        pages = [len(span.pages) for span in self.spans]
        long_pages = range(sum(pages[:short]), sum(pages))
        starts = [0, *accumulate(lengths)]
        asking = [index for index in range(decodes, len(lengths)) if self.spans[index].following]
        scored = range(starts[asking[0]], starts[asking[-1] + 1]) if asking else range(0)
        long = (long_pages, tuple((span.start, len(span.tokens)) for span in self.spans[short:]))
        return StepShape(decodes, len(lengths) - decodes, starts[-1], short, starts[short], *long, scored)

    @property
    def scores(self) -> bool:
        return any(span.following or (span.samples and span.sampling.logprobs is not None) for span in self.spans)
