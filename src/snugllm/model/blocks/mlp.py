"""This is the dense gated MLP. Ranks split its width."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.activation import GatedActivation
from snugllm.model.batch import Batch
from snugllm.model.blocks.projection import Projection
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec
from snugllm.spec.activation import SILU, Activation


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    module: str  # holds gate_proj, up_proj and down_proj
    width: int
    bias: bool = False
    activation: Activation = SILU

    def build(self, builder: Builder, layer: str) -> "Mlp | None":
        if not builder.shard.width(self.width):
            return None
        return Mlp(builder, f"{layer}.{self.module}", self)


class Mlp(Block):
    def __init__(self, builder: Builder, name: str, spec: MlpSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        width = builder.shard.width(spec.width)
        gate_and_up = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = Projection(weights, gate_and_up, hidden, bias=spec.bias)
        self._down = Projection(weights, {f"{name}.down_proj": hidden}, width, bias=spec.bias)
        self._activation = spec.activation

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        activated = batch.run(GatedActivation(self._gate_up(batch.run, x), self._activation))
        return self._down(batch.run, activated)
