"""Grouped-query attention over a paged cache."""

from dataclasses import replace

import torch
from torch import Tensor

from snugllm.kernels.attention.decode import DecodeAttention
from snugllm.kernels.attention.gather import GatherKv
from snugllm.kernels.attention.prefill import PrefillAttention
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.rope import RopeAndCache
from snugllm.model.blocks.batch import Batch
from snugllm.model.blocks.cache import take_cache
from snugllm.model.blocks.linear import Projection
from snugllm.model.libraries.kernel import RaggedKernel, delegated
from snugllm.model.weights.parameters import Weights
from snugllm.spec.model import AttentionSpec, ModelSpec


class Attention:
    def __init__(
        self, weights: Weights, name: str, spec: AttentionSpec, model: ModelSpec, rotations: Tensor, pages: int
    ) -> None:
        heads, kv_heads = weights.shard.heads(spec)
        self.spec = weights.shard.attention(spec)
        self.rotations, self.cache = rotations, take_cache(weights.arena, self.spec, model, pages)
        self.eps = model.norm_eps
        width, kv_width = heads * spec.head_dim, kv_heads * spec.head_dim
        inputs = {f"{name}.q_proj": width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Projection(weights, inputs, model.hidden_size, bias=spec.qkv_bias)
        self.out = Projection(weights, {f"{name}.o_proj": model.hidden_size}, width, bias=spec.out_bias)
        norms = {f"{name}.q_norm.weight": spec.head_dim, f"{name}.k_norm.weight": spec.head_dim}
        self.norms = weights.joined(norms, "norm").view(2, -1) if spec.qk_norm else None

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        run, shape = batch.run, batch.shape
        qkv = self.qkv(run, x).view(shape.tokens, -1, self.spec.head_dim)
        queries = run(
            RopeAndCache(qkv, self.cache, self.rotations, batch.positions, batch.locations, self.norms, self.eps)
        )
        return self.out(run, self.attend(batch, queries).flatten(1))

    def attend(self, batch: Batch, queries: Tensor) -> Tensor:
        """Like `queries`, once the step's own keys and values are in the cache."""
        run, shape, libraries = batch.run, batch.shape, batch.libraries
        # Padding that held leftovers would be routed to experts that no real token needs.
        attended = torch.zeros_like(queries) if shape.padded else torch.empty_like(queries)
        inputs, scale = (queries, self.cache, batch.table), self.spec.scale
        if shape.decodes:
            run(delegated(DecodeAttention(*inputs, range(shape.decodes), scale, attended), libraries.decode))
        if shape.prefills:
            prefill = PrefillAttention(*inputs, range(shape.decodes, shape.spans), scale, attended)
            if not isinstance(kernel := libraries.prefill_for(shape), RaggedKernel):
                run(delegated(prefill, kernel))
            elif shape.long_spans:
                self._squares_first(batch, prefill, kernel)
            else:
                run(prefill)
        return attended

    def _squares_first(self, batch: Batch, prefill: PrefillAttention, kernel: RaggedKernel) -> None:
        queries, (kv_heads, head_dim) = prefill.queries, self.cache.shape[3:]
        entries = batch.run(GatherKv(self.cache, batch.locations, kv_heads * head_dim, queries.dtype))
        keys, values = (each.view(-1, kv_heads, head_dim) for each in entries)
        lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        settings = (batch.shape, kernel.granule, prefill.scale)
        batch.run(delegated(RaggedAttention(queries, keys, values, *settings, lse, prefill.into), kernel))
        if not batch.shape.is_all_ragged(kernel.granule):
            batch.run(replace(prefill, granule=kernel.granule, ragged_lse=lse))
