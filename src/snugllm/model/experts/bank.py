"""Some of a layer's routed experts, side by side in one memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.spec.model import MoeSpec
from snugllm.spec.placement import Cut


@dataclass(frozen=True, eq=False)
class Bank:
    gate_up: Matrix
    down: Matrix
    # On the device, and -1 for an expert that is elsewhere. Kernels reach experts only through this table, so one
    # can move without a new CUDA graph.
    slot_of: Tensor

    @classmethod
    def of(cls, weights: Weights, layer: str, spec: MoeSpec, hidden: int, *, in_host: bool) -> "Bank | None":
        """The experts that this rank has in one memory, if any."""
        share, names = weights.shard.experts(spec), spec.names
        if not (experts := share.hosted if in_host else share.resident):
            return None
        gate, up, down = (f"{layer}.{names.expert}.{projection}" for projection in names.projections)
        whole_gate_up, whole_down = ([f"{layer}.{name}" for name in each] for each in (names.gate_up, names.down))
        stack = Stack(Cut(spec.experts, experts), in_host)
        slots = [experts.index(expert) if expert in experts else -1 for expert in range(spec.experts)]
        return cls(
            weights.stack(stack, {gate: share.width, up: share.width}, hidden, whole_gate_up),
            weights.stack(stack, {down: hidden}, share.width, whole_down),
            weights.arena.take("tables", (spec.experts,), torch.int32).copy_(torch.tensor(slots)),
        )

    def __len__(self) -> int:
        return len(self.down.values)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Each has the slot as its first dimension."""
        return self.gate_up.parts + self.down.parts

    @property
    def expert_bytes(self) -> int:
        return (self.gate_up.nbytes + self.down.nbytes) // len(self)

    def __call__(
        self, run: Run, x: Tensor, routing: Routing, total: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        """`total`, plus these experts' part of the layer's result."""
        return run(FusedExperts(x, routing, self.slot_of, self.gate_up, self.down, total, into))
