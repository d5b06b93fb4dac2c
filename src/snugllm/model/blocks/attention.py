"""Grouped-query attention (GQA) reads the whole context or a sliding window. Ranks split its heads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from snugllm.kernels.attention.qk_norm import NormAcrossHeads, SumSquares
from snugllm.kernels.attention.rope import RopeAndCache
from snugllm.kernels.attention.scale_heads import ScaleHeads
from snugllm.model.batch import Batch
from snugllm.model.blocks.paged_kv import PagedKv, RotateAndCache
from snugllm.model.blocks.ring_kv import RingKv
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.builder import Builder
from snugllm.model.libraries.library import HeadSizes
from snugllm.model.parts import Block, KeyCost, RememberingBlock
from snugllm.model.projection import Projection
from snugllm.model.spec import BlockSpec
from snugllm.spec.placement import Cut, Shard


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm comes before the rotary positions, over each head of queries and keys or across all their heads."""

    over: Literal["head", "all heads"]
    eps: float
    zero_centred: bool = False  # If so, it multiplies by 1 + weight.
    norms_values: bool = False  # If so, each head of values is normalised too, with no weights.

    def __post_init__(self) -> None:
        assert self.over == "head" or not (self.zero_centred or self.norms_values), "a norm across heads is plain"


_NO_NORM = QkNorm("head", eps=0.0)


class Heads(NamedTuple):
    """One rank has these query heads, and the KV heads that they read."""

    queries: Cut
    kv: Cut


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    module: str  # holds q_proj, k_proj, v_proj, o_proj and any q_norm, k_norm and sinks
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: QkNorm | None = None
    window: int | None = None  # A query sees this many keys, its own included.
    gated: bool = False  # If so, q_proj follows each head's query with a gate, whose sigmoid multiplies its result.
    sinks: bool = False  # If so, each head has a learnt score, which takes a share of its softmax and adds nothing.
    keys_are_values: bool = False  # If so, there is no v_proj, and k_proj gives both.
    input_size: int | None = None  # where that is not the hidden size

    def split(self, shard: Shard) -> Heads:
        """Ranks take whole KV heads with their queries. With more ranks than that, several repeat a KV head."""
        group = self.heads // self.kv_heads
        unit = shard.fewest_heads(self.head_dim)
        ranks = shard.placement.ranks
        if ranks <= self.kv_heads or group % unit:
            kv = shard.cut(self.kv_heads, unit=unit // math.gcd(unit, group))
            return Heads(queries=kv * group, kv=kv)
        turn, kv_head = divmod(shard.rank, self.kv_heads)
        holders = len(range(kv_head, ranks, self.kv_heads))
        members = Cut.evenly(group, turn, holders, unit).own
        queries = range(kv_head * group + members.start, kv_head * group + members.stop)
        own_kv = range(kv_head, kv_head + 1 if members else kv_head)
        return Heads(queries=Cut(self.heads, queries, unit), kv=Cut(self.kv_heads, own_kv, 1))

    def build(self, builder: Builder, layer: str) -> Block | None:
        if self.split(builder.shard).queries:
            return Attention(builder, f"{layer}.{self.module}", self)
        if self.qk_norm and self.qk_norm.over == "all heads":
            return _NoHeads()
        return None


class Kv(Protocol):
    """It holds a block's keys and values, and decides which of them a query sees."""

    cache: Tensor

    def __call__(self, batch: Batch, rotate_and_cache: RotateAndCache, gates: Tensor | None = None) -> Tensor: ...


class Attention(RememberingBlock):
    def __init__(
        self, builder: Builder, name: str, spec: AttentionSpec, make_kv: Callable[[HeadSizes, Cut], Kv] | None = None
    ) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        heads = spec.split(builder.shard)
        query_width = heads.queries * spec.head_dim
        kv_width = heads.kv * spec.head_dim
        qkv = {f"{name}.q_proj": query_width * (2 if spec.gated else 1), f"{name}.k_proj": kv_width}
        if not spec.keys_are_values:
            qkv[f"{name}.v_proj"] = kv_width
        self._spec = spec
        self._qkv = Projection(weights, qkv, spec.input_size or hidden, bias=spec.qkv_bias)
        self._out = Projection(weights, {f"{name}.o_proj": hidden}, query_width, bias=spec.out_bias)
        self._rotations = spec.rope.table(builder)
        self._cache_scales = builder.cache_scales(name, ("k", "v"), heads.kv)

        self._head_norms = None
        self._norm_across_heads = None
        if spec.qk_norm and spec.qk_norm.over == "head":
            norms = {f"{name}.q_norm.weight": spec.head_dim, f"{name}.k_norm.weight": spec.head_dim}
            self._head_norms = weights.joined(norms, "norm").view(2, -1)
        elif spec.qk_norm:
            self._norm_across_heads = _WideQkNorm(builder, name, spec, spec.qk_norm.eps)
        sinks = weights.plain([f"{name}.sinks"], (heads.queries,), "bias", torch.float32) if spec.sinks else None

        sizes = HeadSizes(
            heads=len(heads.queries),
            kv_heads=len(heads.kv),
            key_dim=spec.head_dim,
            value_dim=spec.head_dim,
            scale=spec.scale,
        )
        self.kv: Kv
        if make_kv:
            self.kv = make_kv(sizes, heads.kv)
        elif spec.window and spec.window < builder.limits.max_model_len:
            self.kv = RingKv(builder, name, sizes, heads.kv, spec.window, sinks)
        else:  # A window that holds the whole context hides nothing, and pages take less memory than rings.
            self.kv = PagedKv(builder, name, sizes, heads.kv, sinks)
        key_cost = KeyCost(
            bytes=2 * len(kv_width) * builder.cache_dtype.itemsize, flops=4 * len(query_width), window=spec.window
        )
        self.key_costs = (key_cost,)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        by_head, rotate_and_cache = self._project(batch, x)
        attended = self.kv(batch, rotate_and_cache, gates=by_head if self._spec.gated else None)
        if self._cache_scales is not None:
            attended = batch.run(ScaleHeads(attended, self._cache_scales, side=1))
        return self._out(batch.run, attended.flatten(1))

    def remember(self, batch: Batch, x: Tensor) -> None:
        assert not isinstance(self.kv, RingKv)
        _, rotate_and_cache = self._project(batch, x)
        rotate_and_cache(self.kv.cache, batch.inputs.locations)

    def _project(self, batch: Batch, x: Tensor) -> tuple[Tensor, RotateAndCache]:
        """Return all the heads of the queries, keys and values, and what takes them further."""
        qkv = self._qkv(batch.run, x)
        if self._norm_across_heads:
            self._norm_across_heads(batch, qkv)
        spec = self._spec
        norm = spec.qk_norm or _NO_NORM
        by_head = qkv.view(len(x), -1, spec.head_dim)

        def rotate_and_cache(cache: Tensor, locations: Tensor) -> Tensor:
            return batch.run(
                RopeAndCache(
                    qkv=by_head,
                    cache=cache,
                    rotations=self._rotations,
                    positions=batch.inputs.positions,
                    locations=locations,
                    norm_weights=self._head_norms,
                    eps=norm.eps,
                    cache_scales=self._cache_scales,
                    rotary_width=spec.rope.width,
                    zero_centred=norm.zero_centred,
                    norms_values=norm.norms_values,
                    gated=spec.gated,
                    keys_are_values=spec.keys_are_values,
                )
            )

        return by_head, rotate_and_cache


class _WideQkNorm:
    """The norm spans heads that are on other ranks, so the ranks add up their sums of squares first."""

    def __init__(self, builder: Builder, name: str, spec: AttentionSpec, eps: float) -> None:
        heads = spec.split(builder.shard)
        self._queries = heads.queries * spec.head_dim
        self._keys = heads.kv * spec.head_dim
        self._eps = eps
        norms = {f"{name}.q_norm.weight": self._queries, f"{name}.k_norm.weight": self._keys}
        self._weight = builder.weights.joined(norms, "norm")
        # Of the ranks that repeat a KV head, only the one with its first query counts it.
        self._counts_keys = heads.queries.own.start % (spec.heads // spec.kv_heads) == 0

    def __call__(self, batch: Batch, qkv: Tensor) -> None:
        sums = None
        if batch.ranks > 1:
            own = SumSquares(
                qkv, query_width=len(self._queries), key_width=len(self._keys), counts_keys=self._counts_keys
            )
            sums = batch.sum_over_ranks(batch.run(own))
        batch.run(
            NormAcrossHeads(
                qkv,
                weight=self._weight,
                query_width=len(self._queries),
                whole_query_width=self._queries.whole,
                whole_key_width=self._keys.whole,
                eps=self._eps,
                sums=sums,
            )
        )


class _NoHeads(Block):
    """A rank without heads must still take part in the sums of a norm across heads."""

    def __call__(self, batch: Batch, x: Tensor) -> None:
        batch.sum_over_ranks(x.new_zeros(len(x), 2, dtype=torch.float32))
