"""Gemma's experts stand beside an MLP, and the stream gives their router an input of its own."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.blocks.moe import Moe, MoeSpec
from snugllm.model.builder import Builder
from snugllm.model.parts import Block, RouterInput
from snugllm.model.spec import BlockSpec


@dataclass(frozen=True)
class BesideMlp(BlockSpec):
    """These experts read the same residual as the sublayer before them."""

    experts: MoeSpec

    @property
    def moe(self) -> MoeSpec:
        return self.experts

    def build(self, builder: Builder, layer: str) -> Block:
        return _ExpertsBesideMlp(self.experts.build(builder, layer), builder.shared(RouterInput, RouterInput))


class _ExpertsBesideMlp(Block):
    def __init__(self, experts: Moe, router_input: RouterInput) -> None:
        self._experts = experts
        self._router_input = router_input

    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        return self._experts(batch, x, router_input=self._router_input.tensor)
