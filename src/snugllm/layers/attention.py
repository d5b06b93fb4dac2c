"""Grouped-query attention over a paged cache."""

from dataclasses import replace

import torch
from torch import Tensor

from snugllm.kernels.decode_attention import DecodeAttention
from snugllm.kernels.prefill_attention import PrefillAttention
from snugllm.kernels.rope import RopeAndCache
from snugllm.layers.batch import Batch
from snugllm.layers.cache import take_cache
from snugllm.layers.linear import Projection
from snugllm.memory.weights import Weights
from snugllm.spec.model import AttentionSpec, ModelSpec


class Attention:
    def __init__(
        self, weights: Weights, name: str, spec: AttentionSpec, model: ModelSpec, rotations: Tensor, pages: int
    ) -> None:
        heads, kv_heads = weights.shard.heads(spec)
        self.spec = replace(spec, heads=len(heads), kv_heads=len(kv_heads))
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
        # Padding that held leftovers would be routed to experts that no real token needs.
        attended = torch.zeros_like(queries) if shape.padded else torch.empty_like(queries)
        decodes, prefills = range(shape.decodes), range(shape.decodes, shape.spans)
        if decodes:
            run(DecodeAttention(queries, self.cache, batch.table, decodes, self.spec.scale, attended))
        if prefills:
            run(PrefillAttention(queries, self.cache, batch.table, prefills, self.spec.scale, attended))
        return self.out(run, attended.flatten(1))
