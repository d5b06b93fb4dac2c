"""The planner sets these bounds."""

from dataclasses import dataclass

from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE


@dataclass(frozen=True)
class Limits:
    """The scheduler keeps within these bounds, and every buffer is sized for them."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    has_states: bool = False  # whether any block has a store per request
    snapshots: int = 0  # copies of a request's states that the cache can hold

    @property
    def pages(self) -> int:
        """The pool has this many pages."""
        return ceil_div(self.kv_cache_tokens, PAGE_SIZE)

    @property
    def request_pages(self) -> int:
        """One request has at most this many pages."""
        return ceil_div(self.max_model_len, PAGE_SIZE)
