"""The pre-norm decoder that every family is an instance of, as one rank has it."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.collective import SumOverRanks
from snugllm.model.blocks.attention import Attention
from snugllm.model.blocks.batch import Batch
from snugllm.model.blocks.latent_attention import LatentAttention
from snugllm.model.blocks.mlp import Mlp, Moe
from snugllm.model.blocks.norm import AddNorm
from snugllm.model.blocks.rotary import rotation_table
from snugllm.model.blocks.vocabulary import Vocabulary
from snugllm.model.weights.parameters import Weights
from snugllm.spec.limits import Limits
from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec, MoeSpec

Block: TypeAlias = Callable[[Batch, Tensor], Tensor | None]
"""Gives a rank's part of a sum, if it has one."""


def _attention(
    weights: Weights, name: str, spec: AttentionSpec | LatentSpec, model: ModelSpec, rotations: Tensor, pages: int
) -> Attention | LatentAttention | None:
    """None if this rank has no heads."""
    if isinstance(spec, LatentSpec):
        return (
            LatentAttention(weights, name, spec, model, rotations, pages) if weights.shard.latent_heads(spec) else None
        )
    return Attention(weights, name, spec, model, rotations, pages) if weights.shard.heads(spec).queries else None


class DecoderLayer:
    def __init__(self, weights: Weights, model: ModelSpec, index: int, rotations: Tensor, pages: int) -> None:
        name, spec, first = f"model.layers.{index}", model.layers[index], len(weights.parameters)
        input_scale = model.residual_scale if index else model.embedding_scale
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", model, input_scale)
        self.attention = _attention(weights, f"{name}.self_attn", spec.attention, model, rotations, pages)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", model, model.residual_scale)
        self.mlp = (
            Moe(weights, name, spec.mlp, model.hidden_size)
            if isinstance(spec.mlp, MoeSpec)
            else Mlp.of(weights, f"{name}.mlp", spec.mlp, model.hidden_size)
        )
        self._alone = weights.shard.placement.ranks == 1
        # Layers of one kind make the same launches and allocations.
        self.kind = (spec, *((each.tensor.shape, each.tensor.dtype) for each in weights.parameters[first:]))

    def __call__(self, batch: Batch, x: Tensor, residual: Tensor) -> Tensor:
        """`x` and the result are yet to be added to `residual`; the next norm does that."""
        x = self._summed(self.attention, batch, self.attention_norm(batch.run, x, residual))
        return self._summed(self.mlp, batch, self.mlp_norm(batch.run, x, residual))

    def _summed(self, block: Block | None, batch: Batch, x: Tensor) -> Tensor:
        if block is None or (part := block(batch, x)) is None:
            part = torch.zeros_like(x)
        return part if self._alone else batch.run(SumOverRanks(part))


class Decoder:
    def __init__(self, weights: Weights, model: ModelSpec, limits: Limits) -> None:
        ropes = [layer.attention.rope for layer in model.layers]
        rotations = {rope: rotation_table(weights.arena, rope, limits.max_model_len) for rope in dict.fromkeys(ropes)}
        self.vocabulary = Vocabulary(weights, model)
        self.layers = [DecoderLayer(weights, model, i, rotations[rope], limits.pages) for i, rope in enumerate(ropes)]
        self.norm = AddNorm(weights, "model.norm", model, model.residual_scale)
        self.mixtures = [layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)]

    @property
    def resident_bytes(self) -> int:
        """Of the routed experts that are on the device."""
        return sum(len(moe.resident) * moe.resident.expert_bytes for moe in self.mixtures if moe.resident)

    def __call__(self, batch: Batch, tokens: Tensor) -> Tensor:
        """The last hidden state of each token."""
        x = self.vocabulary.embed(batch.run, tokens)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(batch, x, residual)
        return self.norm(batch.run, x, residual)
