"""In sparse latent attention, a token attends only to the keys that an indexer chooses for it.

No two tokens have the same keys, so prompts take the absorbed form too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.blocks.indexer import Indexer, IndexerSpec
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.latents import LatentBlock, VisibleKeys
from snugllm.model.builder import Builder
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.parts import KeyCost
from snugllm.model.spec import BlockSpec


@dataclass(frozen=True)
class SparseSpec(BlockSpec):
    latent: LatentSpec
    top_k: int
    indexer: IndexerSpec | None  # Without one, a block takes the choice of the last block that has one.

    def build(self, builder: Builder, layer: str) -> "SparseAttention | None":
        if not self.latent.split(builder.shard):
            return None
        return SparseAttention(builder, f"{layer}.{self.latent.module}", self)


class _Selection:
    """This is the latest choice of keys, which all the sparse blocks of a model share."""

    def __init__(self, builder: Builder, top_k: int) -> None:
        tokens = builder.limits.max_num_batched_tokens
        self.chosen = builder.table(tokens, top_k)
        self._starts = builder.table(tokens).copy_(torch.arange(tokens) * top_k)
        self._lengths = builder.table(tokens)
        builder.preludes.append(self._count)

    def _count(self, batch: Batch) -> None:
        if not batch.keeps_choice:
            self._lengths[: batch.bucket.tokens].copy_(batch.inputs.visible).clamp_(max=self.chosen.shape[1])

    def keys_in(self, cache: Tensor) -> VisibleKeys:
        """To attention, each chosen key is a page of one token."""
        return VisibleKeys(
            cache=cache.view(-1, 1, cache.shape[2]),
            lengths=self._lengths,
            page_starts=self._starts,
            pages=self.chosen.flatten(),
            max_length=self.chosen.shape[1],
        )


class SparseAttention(LatentBlock):
    def __init__(self, builder: Builder, name: str, spec: SparseSpec) -> None:
        latent = spec.latent
        super().__init__(builder, name, latent)
        top_k = min(spec.top_k, builder.limits.max_model_len)
        self._selection = builder.shared((_Selection, top_k), lambda: _Selection(builder, top_k))
        self._backends = AttentionBackends.of(builder, self._sizes, decode=[], prefill=[])
        flops = 2 * self._heads * (2 * latent.rank + latent.rope.width)
        self.key_costs = (KeyCost(bytes=self._entry_bytes, flops=flops, window=top_k),)
        self.indexer = None
        if spec.indexer:
            query_width = latent.query_rank or builder.model.hidden_size
            self.indexer = Indexer(builder, name, spec.indexer, query_width, self._selection.chosen)
            self.key_costs += (self.indexer.key_cost,)

    def choose_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        if self.indexer and not batch.keeps_choice:
            self.indexer(batch, x, query_inputs, needs_host=self._backends.needs_host(batch.bucket))

    def remember_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        if self.indexer:
            self.indexer.cache_keys(batch, x, query_inputs)

    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        attended = queries.new_empty(len(queries), self._heads, self._spec.value_dim)
        self._absorbed(batch, self._selection.keys_in(self.cache), queries, rotary, attended)
        return attended
