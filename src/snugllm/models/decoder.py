"""The pre-norm decoder that every family is an instance of."""

import torch
from torch import Tensor

from snugllm.kernels.linear import Linear
from snugllm.kernels.matrix import Matrix
from snugllm.kernels.operation import Run
from snugllm.layers.attention import Attention
from snugllm.layers.batch import Batch
from snugllm.layers.latent_attention import LatentAttention
from snugllm.layers.mlp import Mlp, Moe
from snugllm.layers.norm import AddNorm
from snugllm.layers.rotary import rotation_table
from snugllm.memory.arena import torch_dtype
from snugllm.memory.weights import Weights
from snugllm.spec.model import LatentSpec, ModelSpec, MoeSpec
from snugllm.spec.plan import Limits
from snugllm.spec.step import PAGE_SIZE

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class DecoderLayer:
    def __init__(self, weights: Weights, model: ModelSpec, index: int, rotations: Tensor, pages: int) -> None:
        name, spec = f"model.layers.{index}", model.layers[index]
        input_scale = model.residual_scale if index else model.embedding_scale
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", model, input_scale)
        cache_shape = (pages, *spec.attention.page_shape(PAGE_SIZE))
        cache = weights.arena.take("kv_cache", cache_shape, torch_dtype(model.cache_dtype)).zero_()
        self.attention = (
            LatentAttention(weights, f"{name}.self_attn", spec.attention, model.hidden_size, rotations, cache)
            if isinstance(spec.attention, LatentSpec)
            else Attention(weights, f"{name}.self_attn", spec.attention, model, rotations, cache)
        )
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", model, model.residual_scale)
        self.mlp = (
            Moe(weights, name, spec.mlp, model.hidden_size)
            if isinstance(spec.mlp, MoeSpec)
            else Mlp(weights, f"{name}.mlp", spec.mlp, model.hidden_size)
        )

    def __call__(self, batch: Batch, x: Tensor, residual: Tensor) -> Tensor:
        """`x` and the result are yet to be added to `residual`; the next norm does that."""
        x = self.attention(batch, self.attention_norm(batch.run, x, residual))
        return self.mlp(batch.run, self.mlp_norm(batch.run, x, residual))


class Decoder:
    def __init__(self, weights: Weights, model: ModelSpec, limits: Limits) -> None:
        table, tied = (model.vocab_size, model.hidden_size), model.tied_embeddings
        ropes = [layer.attention.rope for layer in model.layers]
        rotations = {rope: rotation_table(weights.arena, rope, limits.max_model_len) for rope in dict.fromkeys(ropes)}
        self.embedding = weights.plain([_EMBEDDING, _HEAD] if tied else [_EMBEDDING], table, "embedding")
        self.layers = [DecoderLayer(weights, model, i, rotations[rope], limits.pages) for i, rope in enumerate(ropes)]
        self.norm = AddNorm(weights, "model.norm", model, model.residual_scale)
        self.head = Matrix.plain(self.embedding) if tied else weights.scorer([_HEAD], *table, "head")
        self.logit_scale = model.logit_scale

    def __call__(self, batch: Batch, tokens: Tensor) -> Tensor:
        """The last hidden state of each token."""
        x = self.embedding.index_select(0, tokens)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(batch, x, residual)
        return self.norm(batch.run, x, residual)

    def logits(self, run: Run, hidden: Tensor, into: Tensor) -> None:
        run(Linear(hidden, self.head, into=into))
        if self.logit_scale != 1:
            into.mul_(self.logit_scale)
