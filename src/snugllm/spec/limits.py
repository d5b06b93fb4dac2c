"""The bounds that the planner sets."""

from dataclasses import dataclass

from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE


@dataclass(frozen=True)
class Limits:
    """The bounds that the scheduler keeps, and that every buffer is sized for."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    has_states: bool = False  # whether any block has a store per request, beside those per token
    snapshots: int = 0  # copies of a request's states that the cache can hold

    @property
    def pages(self) -> int:
        return ceil_div(self.kv_cache_tokens, PAGE_SIZE)

    @property
    def chunk_pages(self) -> int:
        """Latent attention expands a step's worth of keys at a time, so a small step has a small workspace."""
        return ceil_div(self.max_num_batched_tokens, PAGE_SIZE)
