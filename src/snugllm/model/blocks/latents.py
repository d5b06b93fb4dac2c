"""Multi-head latent attention (MLA) stores only latents. Ranks split its heads, and each has all the latents.

A head's keys and values are the latents times its rows of one matrix. For few new tokens it is cheaper to apply
that matrix to the queries and to the result (*absorbed*). This file has what dense and sparse attention share.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.gates import GateHeads
from snugllm.kernels.attention.latent_rope import LatentRopeAndCache
from snugllm.kernels.attention.scale_heads import ScaleHeads
from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.kernels.backend import Backend
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.operation import Run
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.libraries.library import HeadSizes
from snugllm.model.parts import RememberingBlock
from snugllm.model.projection import Projection
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.step import PAGE_SIZE

if TYPE_CHECKING:
    from snugllm.model.blocks.latent_attention import LatentSpec

_OVERFLOWS = "Models of DeepSeek's kind are known to overflow float16 and write nonsense. --dtype bfloat16 is safe."


class VisibleKeys(NamedTuple):
    """These say which entries each token of a step attends to, as `AbsorbedAttention` takes them."""

    cache: Tensor
    lengths: Tensor
    page_starts: Tensor
    pages: Tensor
    max_length: int


class _QueryLatents:
    def __init__(self, builder: Builder, name: str, spec: "LatentSpec", rank: int) -> None:
        weights = builder.weights
        self._down = Projection(weights, {f"{name}.q_a_proj": rank}, builder.model.hidden_size, bias=spec.bias)
        self._norm = weights.plain([f"{name}.q_a_layernorm.weight"], (rank,), "norm")
        self._eps = spec.norm_eps

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        return run(AddRmsNorm(x=self._down(run, x), residual=None, weight=self._norm, eps=self._eps))


class LatentBlock(RememberingBlock):
    """It has the projections and the cache. A subclass decides which keys each token attends to, and how."""

    def __init__(self, builder: Builder, name: str, spec: "LatentSpec") -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        heads = spec.split(builder.shard)
        key_dim = spec.nope_dim + spec.rope.width
        entry = spec.rank + spec.rope.width  # A token's latent comes before the rotary key that all its heads share.
        self._spec = spec
        self._heads = len(heads)
        self._rotations = spec.rope.table(builder)
        self.cache = builder.store(name, Store("token", (PAGE_SIZE, entry), builder.cache_dtype, heads=Cut.of(1)))
        self._cache_scale = builder.cache_scales(name, ("k",), Cut.of(1))  # An entry has the scale of the keys.

        self._query_latents = None
        if spec.query_rank:
            self._query_latents = _QueryLatents(builder, name, spec, spec.query_rank)
            self._queries = Projection(weights, {f"{name}.q_b_proj": heads * key_dim}, spec.query_rank)
        else:
            self._queries = Projection(weights, {f"{name}.q_proj": heads * key_dim}, hidden)
        self._entries = Projection(weights, {f"{name}.kv_a_proj_with_mqa": entry}, hidden, bias=spec.bias)
        self._norm = weights.plain([f"{name}.kv_a_layernorm.weight"], (spec.rank,), "norm")
        self.expansion = weights.matrix({f"{name}.kv_b_proj": heads * (spec.nope_dim + spec.value_dim)}, spec.rank)
        self._gates = Projection(weights, {f"{name}.g_proj": heads * spec.value_dim}, hidden) if spec.gated else None
        self._out = Projection(weights, {f"{name}.o_proj": hidden}, heads * spec.value_dim, bias=spec.bias)

        self._sizes = HeadSizes(
            heads=len(heads),
            kv_heads=len(heads),
            key_dim=key_dim,
            value_dim=spec.value_dim,
            scale=spec.scale,
            latent=(spec.rank, spec.rope.width),
        )
        self._entry_bytes = entry * builder.cache_dtype.itemsize
        if builder.model.dtype == "float16":
            builder.hints.append(Hints(warnings=frozenset({_OVERFLOWS})))

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        run = batch.run
        queries = self._project_queries(batch, x, self.choose_keys)
        rotary = self._rotate_and_cache(batch, x, queries)
        attended = self._scaled(run, self.attend(batch, queries, rotary))
        if self._gates:
            run(GateHeads(attended, self._gates(run, x).view_as(attended), rows_each=1))
        return self._out(run, attended.flatten(1))

    def remember(self, batch: Batch, x: Tensor) -> None:
        self._rotate_and_cache(batch, x, self._project_queries(batch, x, self.remember_keys))

    @abstractmethod
    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        """Return [tokens, heads, value_dim]. The cache holds the step's own entries already."""

    def choose_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        """Prepare for `attend`, given the block's input and what the queries are projected from."""

    def remember_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        """Fill the stores that `choose_keys` does, and choose nothing."""

    def _project_queries(self, batch: Batch, x: Tensor, meanwhile: Callable[[Batch, Tensor, Tensor], None]) -> Tensor:
        query_inputs = self._query_latents(batch.run, x) if self._query_latents else x
        meanwhile(batch, x, query_inputs)
        return self._scaled(batch.run, self._queries(batch.run, query_inputs).view(len(x), self._heads, -1))

    def _rotate_and_cache(self, batch: Batch, x: Tensor, queries: Tensor) -> Tensor:
        """Write the step's entries to the cache, and return the queries' rotary part."""
        return batch.run(
            LatentRopeAndCache(
                queries=queries,
                entries=self._entries(batch.run, x),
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

    def _scaled(self, run: Run, heads: Tensor) -> Tensor:
        """Keys and values are linear in an entry, so the queries and the result can make up for its scale."""
        return heads if self._cache_scale is None else run(ScaleHeads(heads, self._cache_scale, side=0))

    def _absorbed(
        self,
        batch: Batch,
        keys: VisibleKeys,
        queries: Tensor,
        rotary: Tensor,
        into: Tensor,
        library: Backend | None = None,
    ) -> None:
        """Attend from as many of the step's first tokens as `into` has rows. A library takes only the first run."""
        run = batch.run
        spec = self._spec
        most = min(batch.bucket.tokens, MOST_TOKENS)
        key_rows = range(spec.nope_dim)
        value_rows = range(spec.nope_dim, spec.nope_dim + spec.value_dim)

        def attend_from(tokens: slice) -> None:
            attention = AbsorbedAttention(
                queries=run(PerHeadMatmul(queries[tokens], self.expansion, key_rows, absorb=True).tiled_for(most)),
                rotary=rotary[tokens],
                cache=keys.cache,
                lengths=keys.lengths[tokens],
                page_starts=keys.page_starts[tokens],
                pages=keys.pages,
                max_length=keys.max_length,
                scale=spec.scale,
            )
            latents = run(attention.tiled_for(most).by(library if tokens.start == 0 else None))
            run(PerHeadMatmul(latents, self.expansion, value_rows, absorb=False, into=into[tokens]).tiled_for(most))

        for first in range(0, len(into), MOST_TOKENS):
            attend_from(slice(first, min(first + MOST_TOKENS, len(into))))
