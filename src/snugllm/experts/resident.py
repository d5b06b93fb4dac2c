"""Routed experts that sit in the memory of the device that runs the model."""

import torch
from torch import Tensor

from snugllm.kernels.moe import FusedExperts
from snugllm.kernels.operation import Run
from snugllm.kernels.route import Routing
from snugllm.memory.weights import Weights
from snugllm.spec.model import MoeSpec


class ResidentExperts:
    def __init__(self, weights: Weights, layer: str, spec: MoeSpec, hidden: int) -> None:
        experts = [f"{layer}.{spec.names.expert.format(i)}" for i in range(spec.experts)]
        self.gate_up = weights.matrices(
            [{f"{expert}.gate_proj": spec.width, f"{expert}.up_proj": spec.width} for expert in experts],
            hidden,
            stacked=[f"{layer}.{name}" for name in spec.names.gate_up],
        )
        self.down = weights.matrices(
            [{f"{expert}.down_proj": hidden} for expert in experts],
            spec.width,
            stacked=[f"{layer}.{name}" for name in spec.names.down],
        )
        # Kernels reach experts only through this table, so one can move without a new CUDA graph.
        self.slot_of = weights.arena.take("tables", (spec.experts,), torch.int32)
        self.slot_of.copy_(torch.arange(spec.experts))

    def __call__(self, run: Run, x: Tensor, routing: Routing) -> Tensor:
        return run(FusedExperts(x, routing, self.slot_of, self.gate_up.values, self.down.values))
