"""In Gemma's residual, each block lies between two RMSNorms, and each layer ends by scaling the sum.

Experts stand beside the MLP before them. The two, and the router, read the same residual through a norm each. Their
results, normalised, are added up and pass through one more norm together. Every norm takes a sum over all ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.streams.sandwich import SandwichNorm
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import RouterInput, Stream
from snugllm.model.spec import Layer, StreamSpec, Sublayer


@dataclass(frozen=True)
class SandwichSpec(StreamSpec):
    """All the names but the last are within a layer."""

    eps: float
    embedding_scale: float
    router_gain: str  # the tensor that weighs the router's input
    joint_norm: str  # of an MLP and its experts together
    layer_scalar: str
    final_norm: str = "model.norm"

    def build(self, builder: Builder) -> "Sandwich":
        return Sandwich(builder, self)


class _Norms:
    """These are the weights around one sublayer, or around an MLP and the experts beside it."""

    def __init__(self, builder: Builder, spec: SandwichSpec, layer: Layer, sublayers: Sequence[Sublayer]) -> None:
        def rows(names: Sequence[str]) -> Tensor:
            widths = {f"{layer.name}.{name}": builder.model.hidden_size for name in names}
            return builder.weights.joined(widths, "norm").view(len(names), -1)

        before = [f"{sublayer.norm}.weight" for sublayer in sublayers]
        after = [f"{sublayer.post_norm}.weight" for sublayer in sublayers]
        has_experts = len(sublayers) > 1
        self.readers = rows([*before, spec.router_gain] if has_experts else before)
        self.branches = rows(after) if has_experts else None
        self.post = rows([f"{spec.joint_norm}.weight"] if has_experts else after).flatten()
        self.layer_scalar = None
        if sublayers[-1] is layer.sublayers[-1]:
            self.layer_scalar = builder.weights.plain([f"{layer.name}.{spec.layer_scalar}"], (1,), "norm")


def _side_by_side(layer: Layer) -> list[list[Sublayer]]:
    """Group the sublayers that read the same residual."""
    groups: list[list[Sublayer]] = []
    for sublayer in layer.sublayers:
        if sublayer.block.moe is None:
            groups.append([])
        groups[-1].append(sublayer)
    return groups


class Sandwich(Stream):
    """A result is added by the kernel that computes the next inputs, so it waits here until then."""

    _unadded: list[Tensor]
    _experts_input: Tensor

    def __init__(self, builder: Builder, spec: SandwichSpec) -> None:
        model = builder.model
        self._eps = spec.eps
        # transformers rounds it to the model's type.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=builder.weights.dtype, device="cpu"))
        self._norms: list[_Norms] = []  # of each block, so an MLP and its experts list the same
        for layer in model.layers:
            for sublayers in _side_by_side(layer):
                self._norms += [_Norms(builder, spec, layer, sublayers)] * len(sublayers)
        # Dummy weights draw this norm as a head. With gains of 1, a tied head's logits would all meet at their cap.
        self._final = builder.weights.plain([f"{spec.final_norm}.weight"], (model.hidden_size,), "head").view(1, -1)
        self._router_input = builder.shared(RouterInput, RouterInput)

    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        self.residual = torch.zeros_like(embeddings)
        self._unadded = [embeddings]

    def read(self, batch: Batch, block: int) -> Tensor:
        if block == len(self._norms):
            (hidden,) = self._add_and_norm(batch, self._norms[-1], self._final)
            return hidden
        readers = self._norms[block].readers
        if block == 0:
            embeddings = self._unadded.pop()
            return batch.run(AddRmsNorm(embeddings, self.residual, readers.flatten(), self._eps, self._embedding_scale))
        if self._is_beside(block):
            return self._experts_input
        x, *for_experts = self._add_and_norm(batch, self._norms[block - 1], readers)
        if for_experts:
            self._experts_input, self._router_input.tensor = for_experts
        return x

    def write(self, batch: Batch, block: int, part: Tensor) -> None:
        if self._is_beside(block):
            del self._experts_input, self._router_input.tensor
        self._unadded.append(batch.sum_over_ranks(part))

    def end(self) -> None:
        del self.residual

    def _is_beside(self, block: int) -> bool:
        return block > 0 and self._norms[block] is self._norms[block - 1]

    def _add_and_norm(self, batch: Batch, writers: _Norms, readers: Tensor) -> tuple[Tensor, ...]:
        result, *from_experts = self._unadded
        self._unadded = []
        return batch.run(
            SandwichNorm(
                x=result,
                residual=self.residual,
                post_weight=writers.post,
                next_weights=readers,
                eps=self._eps,
                from_experts=from_experts[0] if from_experts else None,
                branch_weights=writers.branches,
                layer_scalar=writers.layer_scalar,
            )
        )
