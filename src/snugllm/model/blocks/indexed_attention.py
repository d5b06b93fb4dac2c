"""Qwen's sparse attention is grouped-query attention to the groups of tokens that an indexer chooses."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from snugllm.kernels.attention.decode import DecodeAttention
from snugllm.kernels.attention.turn import TurnHeads, Turning
from snugllm.kernels.compression.counts import Reach
from snugllm.kernels.compression.pool import PoolGroups
from snugllm.model.batch import Batch
from snugllm.model.blocks.attention import Attention, AttentionSpec
from snugllm.model.blocks.paged_kv import RotateAndCache
from snugllm.model.blocks.recent import Recent
from snugllm.model.blocks.selection import Selection
from snugllm.model.builder import Builder
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import HeadSizes
from snugllm.model.projection import Projection, in_runs
from snugllm.model.spec import BlockSpec
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.step import PAGE_SIZE


@dataclass(frozen=True)
class IndexedSpec(BlockSpec):
    attention: AttentionSpec  # Its module holds `indexer`, with index_qk_proj, q_layernorm and k_layernorm.
    top_k: int  # tokens, beside those of the incomplete group
    ratio: int  # the tokens in a group
    index_heads: int
    index_head_dim: int
    eps: float

    def build(self, builder: Builder, layer: str) -> "IndexedAttention | None":
        if not self.attention.split(builder.shard).queries:
            return None
        return IndexedAttention(builder, f"{layer}.{self.attention.module}", self)


class IndexedAttention(Attention):
    def __init__(self, builder: Builder, name: str, spec: IndexedSpec) -> None:
        selection = Selection.of(builder, Reach(spec.ratio, spec.top_k // spec.ratio, reads_tokens=True))
        super().__init__(builder, name, spec.attention, make_kv=partial(_ChosenKv, builder, name, selection))
        self._indexer = _MeanIndexer(builder, f"{name}.indexer", spec, selection)
        self.key_costs = (replace(self.key_costs[0], window=selection.most_tokens), self._indexer.key_cost)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        if not batch.keeps_choice:
            self._indexer(batch, x)
        return super().__call__(batch, x)

    def remember(self, batch: Batch, x: Tensor) -> None:
        self._indexer.cache_keys(batch, x)
        super().remember(batch, x)


class _ChosenKv:
    """Each group lies in the cache as a small page would. So every token is a decode, whose pages are its choice."""

    def __init__(self, builder: Builder, name: str, selection: Selection, sizes: HeadSizes, kv_heads: Cut) -> None:
        ratio = selection.reach.ratio
        page = (PAGE_SIZE // ratio, 2, ratio, sizes.kv_heads, sizes.key_dim)
        self.cache = builder.store(name, Store("token", page, builder.cache_dtype, kv_heads)).flatten(0, 1)
        self._selection = selection
        self._scale = sizes.scale
        AttentionBackends.of(builder, sizes, decode=[], prefill=[])  # No library reads chosen keys.

    def __call__(self, batch: Batch, rotate_and_cache: RotateAndCache, gates: Tensor | None = None) -> Tensor:
        selection = self._selection
        queries = rotate_and_cache(self.cache, batch.inputs.locations)
        table = replace(
            batch.table,
            lengths=selection.counts.keys,
            page_starts=selection.page_starts,
            pages=selection.pages,
            max_length=selection.most_tokens,
        )
        return batch.run(
            DecodeAttention(
                queries=queries,
                cache=self.cache,
                table=table,
                most_spans=len(queries),
                scale=self._scale,
                into=torch.empty_like(queries),
                gates=gates,
            )
        )


class _MeanIndexer:
    """A group's key is the mean of its tokens', and all heads have the same weight. It is whole on every rank."""

    def __init__(self, builder: Builder, name: str, spec: IndexedSpec, selection: Selection) -> None:
        weights = builder.weights
        width = (spec.index_heads + 1) * spec.index_head_dim
        self._spec = spec
        self._selection = selection
        self._projection = Projection(weights, {f"{name}.index_qk_proj": width}, builder.model.hidden_size)
        self._query_turning, self._key_turning = (
            Turning(
                eps=spec.eps,
                weight=weights.plain([f"{name}.{norm}.weight"], (spec.index_head_dim,), "norm", torch.float32),
                zero_centred=True,
                rotations=spec.attention.rope.table(builder),
            )
            for norm in ("q_layernorm", "k_layernorm")
        )
        self._recent = Recent(builder, f"{name}.recent", reach=spec.ratio, width=width, dtype=weights.dtype)
        self._cache = selection.store_keys(builder, name, spec.index_head_dim)
        shape = (builder.limits.max_num_batched_tokens, spec.index_heads)
        self._ones = builder.shared(
            ("ones", shape), lambda: builder.arena.take("tables", shape, torch.float32).fill_(1)
        )
        self.key_cost = selection.scoring_cost(self._cache, spec.index_heads)

    def __call__(self, batch: Batch, x: Tensor) -> None:
        queries = batch.run(TurnHeads(self.cache_keys(batch, x), batch.inputs.positions, self._query_turning))
        self._selection.choose(batch, self._cache, queries, self._ones)

    def cache_keys(self, batch: Batch, x: Tensor) -> Tensor:
        """Write the keys of the groups that the step completes, and return its queries as they are projected."""
        spec = self._spec
        projected = self._projection(batch.run, x)
        with self._recent.including(batch, projected) as rows:
            batch.run(
                PoolGroups(
                    rows=rows,
                    first_column=spec.index_heads * spec.index_head_dim,
                    ratio=spec.ratio,
                    turning=self._key_turning,
                    locations=batch.inputs.locations,
                    into=self._cache.flatten(0, 1),
                )
            )
        return in_runs(projected, spec.index_head_dim)[:, :-1]
