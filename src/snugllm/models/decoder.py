"""The pre-norm decoder that every family is an instance of."""

import torch
from torch import Tensor

from snugllm.kernels.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.layers.attention import Attention
from snugllm.layers.batch import Batch
from snugllm.layers.mlp import Mlp, Moe
from snugllm.layers.norm import AddNorm
from snugllm.layers.rotary import rotation_table
from snugllm.memory.weights import Weights
from snugllm.spec.model import ModelSpec, MoeSpec
from snugllm.spec.plan import Limits

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class DecoderLayer:
    def __init__(self, weights: Weights, model: ModelSpec, index: int, rotations: Tensor, pages: int) -> None:
        name, spec = f"model.layers.{index}", model.layers[index]
        input_scale = model.residual_scale if index else model.embedding_scale
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", model, input_scale)
        self.attention = Attention(weights, f"{name}.self_attn", spec.attention, model, rotations, pages)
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
        rotations = rotation_table(weights.arena, model, limits.max_model_len)
        self.embedding = weights.plain([_EMBEDDING, _HEAD] if tied else [_EMBEDDING], table, "embedding")
        self.layers = [DecoderLayer(weights, model, i, rotations, limits.pages) for i in range(len(model.layers))]
        self.norm = AddNorm(weights, "model.norm", model, model.residual_scale)
        self.head = self.embedding if tied else weights.plain([_HEAD], table, "head")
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
