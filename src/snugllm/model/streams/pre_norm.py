"""This is the usual residual: each block reads it through an RMSNorm, and adds its result to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.norm import AddRmsNorm
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import Stream
from snugllm.model.spec import StreamSpec


@dataclass(frozen=True)
class PreNormSpec(StreamSpec):
    eps: float
    final_norm: str = "model.norm"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's result
    zero_centred: bool = False  # If so, the norms multiply by 1 + weight.

    def build(self, builder: Builder) -> "PreNorm":
        return PreNorm(builder, self)


class PreNorm(Stream):
    """A result is added by the kernel that computes the next norm, so it waits here until then."""

    _unadded: Tensor

    def __init__(self, builder: Builder, spec: PreNormSpec) -> None:
        model = builder.model
        names = [f"{layer.name}.{sublayer.norm}" for layer in model.layers for sublayer in layer.sublayers]
        names.append(spec.final_norm)
        self._spec = spec
        self._norms = [builder.weights.plain([f"{name}.weight"], (model.hidden_size,), "norm") for name in names]

    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        self.residual = torch.zeros_like(embeddings)
        self._unadded = embeddings

    def read(self, batch: Batch, block: int) -> Tensor:
        spec = self._spec
        scale = spec.residual_scale if block else spec.embedding_scale
        add_and_norm = AddRmsNorm(
            x=self._unadded,
            residual=self.residual,
            weight=self._norms[block],
            eps=spec.eps,
            scale=scale,
            zero_centred=spec.zero_centred,
        )
        del self._unadded
        return batch.run(add_and_norm)

    def write(self, batch: Batch, block: int, part: Tensor) -> None:
        self._unadded = batch.sum_over_ranks(part)

    def end(self) -> None:
        del self.residual
