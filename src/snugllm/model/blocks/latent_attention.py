"""Multi-head latent attention, whose cache holds only latents.

A head's keys and values are the latents times its rows of one matrix. For few new tokens it is cheaper to apply
that matrix to the queries and to the result (*absorbed*). For many, it is applied to the latents (*expanded*).
"""

import torch
from torch import Tensor

from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.expanded import ExpandedAttention
from snugllm.kernels.attention.gather import GatherKv
from snugllm.kernels.attention.join_rotary import JoinRotary
from snugllm.kernels.attention.latent_rope import LatentRopeAndCache
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.operation import Run
from snugllm.model.blocks.batch import Batch
from snugllm.model.blocks.cache import take_cache
from snugllm.model.blocks.linear import Projection
from snugllm.model.libraries.kernel import RaggedKernel, delegated
from snugllm.model.weights.parameters import Weights
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.placement import Cut


class LowRankQueries:
    def __init__(self, weights: Weights, name: str, hidden: int, rank: int, width: Cut, spec: LatentSpec) -> None:
        self.down = Projection(weights, {f"{name}.q_a_proj": rank}, hidden, bias=spec.bias)
        self.eps = spec.norm_eps
        self.norm = weights.plain([f"{name}.q_a_layernorm.weight"], (rank,), "norm")
        self.up = Projection(weights, {f"{name}.q_b_proj": width}, rank)

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        return self.up(run, run(AddRmsNorm(self.down(run, x), None, self.norm, self.eps)))


class LatentAttention:
    def __init__(
        self, weights: Weights, name: str, spec: LatentSpec, model: ModelSpec, rotations: Tensor, pages: int
    ) -> None:
        heads, hidden = weights.shard.latent_heads(spec), model.hidden_size
        self.spec = weights.shard.attention(spec)
        self.rotations, self.cache = rotations, take_cache(weights.arena, spec, model, pages)
        width, entry = heads * (spec.nope_dim + spec.rope.width), spec.rank + spec.rope.width
        self.queries = (
            LowRankQueries(weights, name, hidden, spec.query_rank, width, spec)
            if spec.query_rank
            else Projection(weights, {f"{name}.q_proj": width}, hidden)
        )
        self.entries = Projection(weights, {f"{name}.kv_a_proj_with_mqa": entry}, hidden, bias=spec.bias)
        self.norm = weights.plain([f"{name}.kv_a_layernorm.weight"], (spec.rank,), "norm")
        self.expansion = weights.matrix({f"{name}.kv_b_proj": heads * (spec.nope_dim + spec.value_dim)}, spec.rank)
        self.out = Projection(weights, {f"{name}.o_proj": hidden}, heads * spec.value_dim, bias=spec.bias)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        run, spec = batch.run, self.spec
        queries = self.queries(run, x).view(len(x), spec.heads, -1)
        places = (self.cache, self.rotations, batch.positions, batch.locations)
        rotary = run(
            LatentRopeAndCache(queries, self.entries(run, x), *places, self.norm, spec.norm_eps, spec.interleaved)
        )
        return self.out(run, self.attend(batch, queries, rotary).flatten(1))

    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        """[tokens, heads, value_dim], once the step's own entries are in the cache."""
        attended, short = queries.new_empty(*queries.shape[:2], self.spec.value_dim), batch.shape.short_tokens
        for first in range(0, short, MOST_TOKENS):
            self._absorbed(batch, queries, rotary, attended, slice(first, min(first + MOST_TOKENS, short)))
        if batch.shape.long_spans:
            self._expanded(batch, queries, rotary, attended)
        return attended

    def _absorbed(self, batch: Batch, queries: Tensor, rotary: Tensor, attended: Tensor, tokens: slice) -> None:
        run, spec, table = batch.run, self.spec, batch.table
        key_rows, value_rows = range(spec.nope_dim), range(spec.nope_dim, spec.nope_dim + spec.value_dim)
        absorbed = run(PerHeadMatmul(queries[tokens], self.expansion, key_rows, absorb=True))
        places = (batch.visible[tokens], batch.first_pages[tokens], table.pages, table.max_length)
        attention = AbsorbedAttention(absorbed, rotary[tokens], self.cache, *places, spec.scale)
        latents = run(delegated(attention, None if tokens.start else batch.libraries.decode))
        run(PerHeadMatmul(latents, self.expansion, value_rows, absorb=False, into=attended[tokens]))

    def _expanded(self, batch: Batch, queries: Tensor, rotary: Tensor, attended: Tensor) -> None:
        """The long spans' pages, cached and new alike, go in chunks of the size that the plan gave a workspace."""
        shape, pages, granule = batch.shape, batch.shape.long_pages, 0
        lse = attended.new_empty(attended.shape[:2], dtype=torch.float32)
        if isinstance(kernel := batch.libraries.prefill_for(shape), RaggedKernel):
            self._squares(batch, queries, rotary, lse, attended, kernel)
            pages, granule = shape.pages_before_ragged(kernel.granule), kernel.granule
        carried = (torch.empty_like(attended, dtype=torch.float32), lse, attended)

        def attend_to(chunk: range) -> None:
            entries = GatherKv(self.cache, batch.table.pages, self.spec.rank, rotary.dtype, chunk)
            expanded, rotary_keys = self._expand(batch.run, entries)
            settings = (batch.table, chunk.start, shape.long_spans, self.spec.scale, *carried, granule)
            batch.run(ExpandedAttention(queries, rotary, expanded, rotary_keys, *settings))

        for first in range(0, len(pages), batch.chunk_pages):
            attend_to(pages[first : first + batch.chunk_pages])

    def _squares(
        self, batch: Batch, queries: Tensor, rotary: Tensor, lse: Tensor, attended: Tensor, kernel: RaggedKernel
    ) -> None:
        run, spec = batch.run, self.spec
        expanded, rotary_keys = self._expand(run, GatherKv(self.cache, batch.locations, spec.rank, rotary.dtype))
        keys, values = run(JoinRotary(queries, rotary, expanded, rotary_keys)), expanded[..., spec.nope_dim :]
        settings = (batch.shape, kernel.granule, spec.scale)
        run(delegated(RaggedAttention(queries, keys, values, *settings, lse, attended), kernel))

    def _expand(self, run: Run, entries: GatherKv) -> tuple[Tensor, Tensor]:
        """[entries, heads, nope + value_dim], and the rotary keys."""
        latents, rotary_keys = run(entries)
        return run(Linear(latents, self.expansion)).view(len(latents), self.spec.heads, -1), rotary_keys
