"""In sparse latent attention, a token attends only to the keys that an indexer chooses for it.

No two tokens have the same keys, so prompts take the absorbed form too.
"""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.compression.counts import Reach
from snugllm.model.batch import Batch
from snugllm.model.blocks.indexer import IndexerSpec, PooledIndexer, TokenIndexer
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.latents import LatentBlock, VisibleKeys
from snugllm.model.blocks.selection import Selection
from snugllm.model.builder import Builder
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.parts import KeyCost
from snugllm.model.spec import BlockSpec


@dataclass(frozen=True)
class SparseSpec(BlockSpec):
    latent: LatentSpec
    top_k: int  # tokens
    indexer: IndexerSpec | None  # Without one, a block takes the choice of the last block that has one.
    pool: int | None = None  # If given, tokens are chosen in groups of so many, and the incomplete group is read too.

    def build(self, builder: Builder, layer: str) -> "SparseAttention | None":
        if not self.latent.split(builder.shard):
            return None
        return SparseAttention(builder, f"{layer}.{self.latent.module}", self)


class SparseAttention(LatentBlock):
    def __init__(self, builder: Builder, name: str, spec: SparseSpec) -> None:
        latent = spec.latent
        super().__init__(builder, name, latent)
        ratio = spec.pool or 1
        self._selection = Selection.of(builder, Reach(ratio, spec.top_k // ratio, reads_tokens=ratio > 1))
        AttentionBackends.of(builder, self._sizes, decode=[], prefill=[])  # No library reads chosen keys.
        flops = 2 * self._heads * (2 * latent.rank + latent.rope.width)
        self.key_costs = (KeyCost(bytes=self._entry_bytes, flops=flops, window=self._selection.most_tokens),)
        self.indexer = None
        if spec.indexer:
            query_width = latent.query_rank or builder.model.hidden_size
            kind = PooledIndexer if spec.pool else TokenIndexer
            self.indexer = kind(builder, name, spec.indexer, query_width, self._selection)
            self.key_costs += (self.indexer.key_cost,)

    def choose_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        if self.indexer and not batch.keeps_choice:
            self.indexer(batch, x, query_inputs)

    def remember_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        if self.indexer:
            self.indexer.cache_keys(batch, x, query_inputs)

    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        selection = self._selection
        keys = VisibleKeys(
            cache=self.cache.view(-1, selection.reach.ratio, self.cache.shape[2]),
            lengths=selection.counts.keys,
            page_starts=selection.page_starts,
            pages=selection.pages,
            max_length=selection.most_tokens,
        )
        attended = queries.new_empty(len(queries), self._heads, self._spec.value_dim)
        self._absorbed(batch, keys, queries, rotary, attended)
        return attended
