"""The planner sets these bounds."""

from dataclasses import dataclass, replace

from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, padded_sizes

MOST_DRAFTED_TOKENS = 512
"""A step with drafts has at most this many tokens. A larger one is bound by arithmetic, and drafts gain it little."""


@dataclass(frozen=True)
class Limits:
    """The scheduler keeps within these bounds, and every buffer is sized for them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    has_states: bool = False  # whether any block has a store per request
    snapshots: int = 0  # copies of a request's states that the cache can hold
    drafts: int = 0  # the most that follow one token
    # The prefix cache keeps this many of the pages and snapshots that the device has evicted.
    ram_pages: int = 0
    ram_snapshots: int = 0

    @property
    def without_ram_cache(self) -> "Limits":
        return replace(self, ram_pages=0, ram_snapshots=0)

    @property
    def pages(self) -> int:
        """The pool has this many pages."""
        return ceil_div(self.kv_cache_tokens, PAGE_SIZE)

    @property
    def request_pages(self) -> int:
        """One request has at most this many pages."""
        return ceil_div(self.max_model_len, PAGE_SIZE)

    @property
    def most_samples(self) -> int:
        """A step samples at most this many tokens, and one without prompts has no more."""
        with_drafts = min(self.max_num_seqs * (1 + self.drafts), self.max_num_batched_tokens, MOST_DRAFTED_TOKENS)
        return max(self.max_num_seqs, with_drafts)

    @property
    def rows_by_drafts(self) -> dict[int, int]:
        """These are the numbers of drafts that a step may have, ascending, each with the most spans that it allows."""
        widths = padded_sizes(1 + self.drafts)
        rows = {width - 1: min(self.max_num_seqs, self.most_samples // width) for width in widths}
        return {drafts: count for drafts, count in rows.items() if count}
