"""One operation runs the routed experts of a layer, with no word to the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.activation import activate
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.gemv import launch_gemvs, suits_gemvs
from snugllm.kernels.experts.grouped import launch_grouped_gemms
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.launch import Launcher
from snugllm.kernels.matmul.reference import matmul, matmul_scratch
from snugllm.kernels.operation import Operation
from snugllm.spec.activation import SILU, Activation


@dataclass
class FusedExperts(Operation[Tensor]):
    """The result is the weighted sum of each token's experts. One that has no slot here adds nothing."""

    x: Tensor  # [tokens, hidden]
    routing: Routing
    slot_of: Tensor  # [experts] int32; -1 for an expert that is elsewhere
    gate_up: Matrix  # a stack of [2 * width, hidden], by slot
    down: Matrix  # and of [hidden, width]
    shared: Tensor | None = None  # [tokens, hidden], added to the sum
    into: Tensor | None = None  # It may be `shared` itself. Either may be float32, which is then not rounded.
    activation: Activation = SILU
    gate_up_bias: Tensor | None = None  # [slots, 2 * width]
    down_bias: Tensor | None = None  # [slots, hidden]

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    @property
    def case(self) -> str:
        if self.suits_native:
            return "FusedExperts"
        return f"FusedExperts, {self.gate_up.layout.kind} and {self.down.layout.kind}"

    def output(self) -> Tensor:
        return torch.empty_like(self.x) if self.into is None else self.into

    def reference(self, out: Tensor) -> None:
        slots = self.routing.slots(self.slot_of)
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, ranks = torch.where(slots == slot)
            hidden = activate(_project(self.x[tokens], self.gate_up, self.gate_up_bias, slot), self.activation)
            result = _project(hidden, self.down, self.down_bias, slot)
            total.index_add_(0, tokens, result.mul_(self.routing.weights[tokens, ranks, None]))
        if self.shared is not None:
            total.add_(self.shared)
        out.copy_(total)

    def reference_scratch(self) -> int:
        tokens, hidden = self.x.shape
        width = self.down.layout.columns
        held = 4 * tokens * (3 * hidden + width) + 64 * self.routing.experts.numel()
        return held + max(matmul_scratch(tokens, self.gate_up), matmul_scratch(tokens, self.down))

    @property
    def suits_native(self) -> bool:
        return native.can_decode(self.gate_up) and native.can_decode(self.down)

    def native(self, out: Tensor) -> None:
        scratch = native.scratch(self.native_scratch())
        native.call("fused_experts", **self.native_arguments(out, scratch=scratch))

    def native_arguments(self, out: Tensor, *, scratch: Tensor) -> dict[str, Any]:
        """Return the fields of the structure that the C++ library takes."""
        tokens, top_k = self.routing.experts.shape
        return {
            "out": out,
            "x": self.x,
            "shared": self.shared,
            "experts": self.routing.experts,
            "slot_of": self.slot_of,
            "guesses": None,
            "weights": self.routing.weights,
            "gate_up": self.gate_up,
            "down": self.down,
            "gate_up_bias": self.gate_up_bias,
            "down_bias": self.down_bias,
            "tokens": tokens,
            "top_k": top_k,
            "activation": self.activation,
            "scratch": scratch,
        }

    def native_scratch(self) -> int:
        tokens, top_k = self.routing.experts.shape
        return native.experts_scratch(tokens=tokens, top_k=top_k, gate_up=self.gate_up.layout, down=self.down.layout)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        if len(self.down.values) == 0:
            self._without_experts(out)
        elif suits_gemvs(self):
            launch_gemvs(self, out, launcher)
        else:
            launch_grouped_gemms(self, out, launcher)

    def _without_experts(self, out: Tensor) -> None:
        if self.shared is None:
            out.zero_()
        else:
            out.copy_(self.shared)


def _project(x: Tensor, stack: Matrix, biases: Tensor | None, slot: int) -> Tensor:
    """Return one of an expert's two projections, in float32."""
    result = matmul(x, stack[slot])
    return result if biases is None else result.add_(biases[slot])
