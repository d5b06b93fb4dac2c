"""Multi-head latent attention (MLA) stores only latents. Ranks split its heads, and each has all the latents.

A head's keys and values are the latents times its rows of one matrix. For few new tokens it is cheaper to apply
that matrix to the queries and to the result (*absorbed*). For many, it is applied to the latents (*expanded*).
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.expanded import ExpandedAttention
from snugllm.kernels.attention.gather import EntryParts, GatherKv
from snugllm.kernels.attention.join_rotary import JoinRotary
from snugllm.kernels.attention.latent_rope import LatentRopeAndCache
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.scale_heads import ScaleHeads
from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.operation import Run
from snugllm.model.batch import Batch
from snugllm.model.blocks.projection import Projection
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.libraries import cudnn, flashinfer
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import HeadSizes, RaggedLibrary
from snugllm.model.parts import Block, KeyCost
from snugllm.model.spec import BlockSpec
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut, Shard
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, StepShape

_OVERFLOWS = "Models of DeepSeek's kind are known to overflow float16 and write nonsense. --dtype bfloat16 is safe."


@dataclass(frozen=True)
class LatentSpec(BlockSpec):
    module: str  # holds the tensors under DeepSeek's names
    heads: int
    query_rank: int | None  # None where queries come straight from the hidden state
    rank: int
    nope_dim: int  # the part of a query or key head that has no position
    value_dim: int
    scale: float
    rope: RopeSpec
    interleaved: bool  # whether a rotary pair is two neighbours
    bias: bool
    norm_eps: float  # of the two latents' norms

    def split(self, shard: Shard) -> Cut:
        return shard.cut(self.heads, unit=shard.fewest_heads(self.value_dim))

    def build(self, builder: Builder, layer: str) -> "LatentAttention | None":
        if not self.split(builder.shard):
            return None
        return LatentAttention(builder, f"{layer}.{self.module}", self)


class _LowRankQueries:
    def __init__(self, builder: Builder, name: str, spec: LatentSpec, rank: int, width: Cut) -> None:
        weights = builder.weights
        self._down = Projection(weights, {f"{name}.q_a_proj": rank}, builder.model.hidden_size, bias=spec.bias)
        self._norm = weights.plain([f"{name}.q_a_layernorm.weight"], (rank,), "norm")
        self._up = Projection(weights, {f"{name}.q_b_proj": width}, rank)
        self._eps = spec.norm_eps

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        latent = run(AddRmsNorm(x=self._down(run, x), residual=None, weight=self._norm, eps=self._eps))
        return self._up(run, latent)


class LatentAttention(Block):
    def __init__(self, builder: Builder, name: str, spec: LatentSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        heads = spec.split(builder.shard)
        key_dim = spec.nope_dim + spec.rope.width
        entry = spec.rank + spec.rope.width  # A token's latent comes before the rotary key that all its heads share.
        self._spec = spec
        self._heads = len(heads)
        self._entry_parts = EntryParts.latent_and_rotary_key(rank=spec.rank, rope=spec.rope.width)
        self._rotations = spec.rope.table(builder)
        # The largest step's worth of keys is expanded at a time, so a small budget has a small workspace.
        self._chunk_pages = ceil_div(builder.limits.max_num_batched_tokens, PAGE_SIZE)
        self.cache = builder.store(name, Store("token", (PAGE_SIZE, entry), builder.cache_dtype, heads=Cut.of(1)))
        self._cache_scale = builder.cache_scales(name, ("k",), Cut.of(1))  # An entry has the scale of the keys.

        self._queries: _LowRankQueries | Projection
        if spec.query_rank:
            self._queries = _LowRankQueries(builder, name, spec, spec.query_rank, heads * key_dim)
        else:
            self._queries = Projection(weights, {f"{name}.q_proj": heads * key_dim}, hidden)
        self._entries = Projection(weights, {f"{name}.kv_a_proj_with_mqa": entry}, hidden, bias=spec.bias)
        self._norm = weights.plain([f"{name}.kv_a_layernorm.weight"], (spec.rank,), "norm")
        self.expansion = weights.matrix({f"{name}.kv_b_proj": heads * (spec.nope_dim + spec.value_dim)}, spec.rank)
        self._out = Projection(weights, {f"{name}.o_proj": hidden}, heads * spec.value_dim, bias=spec.bias)

        sizes = HeadSizes(
            heads=len(heads),
            kv_heads=len(heads),
            key_dim=key_dim,
            value_dim=spec.value_dim,
            scale=spec.scale,
            latent=(spec.rank, spec.rope.width),
        )
        self.backends = AttentionBackends.of(
            builder, sizes, decode=[flashinfer.Absorbed], prefill=[flashinfer.Ragged, cudnn.CudnnRagged]
        )
        self.key_cost = KeyCost(
            bytes=entry * builder.cache_dtype.itemsize, flops=2 * len(heads) * (key_dim + spec.value_dim)
        )
        if builder.model.dtype == "float16":
            builder.hints.append(Hints(warnings=frozenset({_OVERFLOWS})))

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        run = batch.run
        queries = self._scaled(run, self._queries(run, x).view(len(x), self._heads, -1))
        rotary = run(
            LatentRopeAndCache(
                queries=queries,
                entries=self._entries(run, x),
                cache=self.cache,
                rotations=self._rotations,
                positions=batch.inputs.positions,
                locations=batch.inputs.locations,
                norm_weight=self._norm,
                eps=self._spec.norm_eps,
                interleaved=self._spec.interleaved,
                cache_scale=self._cache_scale,
            )
        )
        return self._out(run, self._scaled(run, self.attend(batch, queries, rotary)).flatten(1))

    def _scaled(self, run: Run, heads: Tensor) -> Tensor:
        """Keys and values are linear in an entry, so the queries and the result can make up for its scale."""
        return heads if self._cache_scale is None else run(ScaleHeads(heads, self._cache_scale, side=0))

    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        """Return [tokens, heads, value_dim]. The cache holds the step's own entries already."""
        attended = queries.new_empty(len(queries), self._heads, self._spec.value_dim)
        if self.backends.needs_host(batch.bucket):
            batch.on_host(partial(self._attend_by_shape, batch), queries, rotary, attended)
        else:
            self._absorbed(batch, queries, rotary, attended, tokens=len(queries))
        return attended

    def _attend_by_shape(
        self, batch: Batch, shape: StepShape, queries: Tensor, rotary: Tensor, attended: Tensor
    ) -> None:
        self._absorbed(batch, queries, rotary, attended, tokens=shape.short_tokens)
        if shape.long_spans:
            self._expanded(batch, shape, queries, rotary, attended)

    def _absorbed(self, batch: Batch, queries: Tensor, rotary: Tensor, attended: Tensor, tokens: int) -> None:
        """Attend from this many of the step's first tokens."""
        for first in range(0, tokens, MOST_TOKENS):
            self._absorbed_run(batch, queries, rotary, attended, slice(first, min(first + MOST_TOKENS, tokens)))

    def _absorbed_run(self, batch: Batch, queries: Tensor, rotary: Tensor, attended: Tensor, tokens: slice) -> None:
        most = min(batch.bucket.tokens, MOST_TOKENS)
        run = batch.run
        spec = self._spec
        key_rows = range(spec.nope_dim)
        value_rows = range(spec.nope_dim, spec.nope_dim + spec.value_dim)
        attention = AbsorbedAttention(
            queries=run(PerHeadMatmul(queries[tokens], self.expansion, key_rows, absorb=True).tiled_for(most)),
            rotary=rotary[tokens],
            cache=self.cache,
            lengths=batch.inputs.visible[tokens],
            page_starts=batch.inputs.first_pages[tokens],
            pages=batch.table.pages,
            max_length=batch.table.max_length,
            scale=spec.scale,
        )
        library = self.backends.decode if tokens.start == 0 else None
        latents = run(attention.tiled_for(most).by(library))
        run(PerHeadMatmul(latents, self.expansion, value_rows, absorb=False, into=attended[tokens]).tiled_for(most))

    def _expanded(self, batch: Batch, shape: StepShape, queries: Tensor, rotary: Tensor, attended: Tensor) -> None:
        """Attend to the long spans' pages, cached and new alike, in chunks that keep the workspace small."""
        pages = shape.long_pages
        multiple = 0
        lse = attended.new_empty(attended.shape[:2], dtype=torch.float32)
        library = self.backends.prefill_for(batch.bucket, shape)
        if isinstance(library, RaggedLibrary):
            self._ragged(batch, shape, queries, rotary, lse, attended, library)
            pages = shape.pages_before_ragged(library.multiple)
            multiple = library.multiple
        partials = torch.empty_like(attended, dtype=torch.float32)

        def attend_to(chunk: range) -> None:
            entries = GatherKv(self.cache, batch.table.pages, self._entry_parts, rotary.dtype, pages=chunk)
            expanded, rotary_keys = self._expand(batch.run, entries)
            batch.run(
                ExpandedAttention(
                    queries=queries,
                    rotary=rotary,
                    expanded=expanded,
                    rotary_keys=rotary_keys,
                    table=batch.table,
                    first_page=chunk.start,
                    spans=shape.long_spans,
                    scale=self._spec.scale,
                    partials=partials,
                    lse=lse,
                    into=attended,
                    ragged_multiple=multiple,
                )
            )

        for first in range(0, len(pages), self._chunk_pages):
            attend_to(pages[first : first + self._chunk_pages])

    def _ragged(
        self,
        batch: Batch,
        shape: StepShape,
        queries: Tensor,
        rotary: Tensor,
        lse: Tensor,
        attended: Tensor,
        library: RaggedLibrary,
    ) -> None:
        """Give a library the new tokens' attention to each other."""
        run = batch.run
        spec = self._spec
        entries = GatherKv(self.cache, batch.inputs.locations, self._entry_parts, rotary.dtype)
        expanded, rotary_keys = self._expand(run, entries)
        ragged = RaggedAttention(
            queries=queries,
            keys=run(JoinRotary(queries, rotary, expanded, rotary_keys)),
            values=expanded[..., spec.nope_dim :],
            shape=shape,
            ragged_multiple=library.multiple,
            scale=spec.scale,
            lse=lse,
            into=attended,
        )
        run(ragged.by(library))

    def _expand(self, run: Run, entries: GatherKv) -> tuple[Tensor, Tensor]:
        """Return the entries' keys and values, as [entries, heads, nope + value_dim], and their rotary keys."""
        latents, rotary_keys = run(entries)
        expanded = run(Linear(latents, self.expansion).tiled_for(self._chunk_pages * PAGE_SIZE))
        return expanded.view(len(latents), self._heads, -1), rotary_keys
