"""This is the dense gated MLP. Ranks split its width."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.activation import GatedActivation
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.projection import Projection
from snugllm.model.spec import BlockSpec
from snugllm.model.weights.parameters import Modules
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.placement import Cut


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    module: str
    width: int
    bias: bool = False
    activation: Activation = SILU
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # within the module

    def build(self, builder: Builder, layer: str) -> "Mlp | None":
        if not builder.shard.width(self.width):
            return None
        return Mlp(builder, layer, self)

    def projections(self, layer: str, width: Cut, hidden: int) -> tuple[Modules, Modules]:
        """Return the modules of its two matmuls."""
        gate, up, down = (f"{layer}.{self.module}.{name}" for name in self.names)
        return {gate: width, up: width}, {down: hidden}


class Mlp(Block):
    def __init__(self, builder: Builder, layer: str, spec: MlpSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        width = builder.shard.width(spec.width)
        gate_up, down = spec.projections(layer, width, hidden)
        self._gate_up = Projection(weights, gate_up, hidden, bias=spec.bias)
        self._down = Projection(weights, down, width, bias=spec.bias)
        self._activation = spec.activation

    def __call__(self, batch: Batch, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """As a gated shared expert, which has no bias, it is given the routing's `weights`, and takes the last."""
        activated = batch.run(GatedActivation(self._gate_up(batch.run, x), self._activation, weights))
        return self._down(batch.run, activated)
