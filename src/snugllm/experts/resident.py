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
        names = spec.names
        gate, up, down = (f"{layer}.{names.expert}.{projection}" for projection in names.projections)
        whole_gate_up, whole_down = ([f"{layer}.{name}" for name in each] for each in (names.gate_up, names.down))
        self.gate_up = weights.stack(spec.experts, {gate: spec.width, up: spec.width}, hidden, whole_gate_up)
        self.down = weights.stack(spec.experts, {down: hidden}, spec.width, whole_down)
        # Kernels reach experts only through this table, so one can move without a new CUDA graph.
        self.slot_of = weights.arena.take("tables", (spec.experts,), torch.int32)
        self.slot_of.copy_(torch.arange(spec.experts))

    def __call__(self, run: Run, x: Tensor, routing: Routing, shared: Tensor | None) -> Tensor:
        return run(FusedExperts(x, routing, self.slot_of, self.gate_up, self.down, shared))
