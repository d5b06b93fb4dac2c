"""The routed experts of one layer, with no word to the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.activation import activate
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.gemv import run_ungrouped
from snugllm.kernels.experts.grouped import run_grouped
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.launch import Launcher
from snugllm.kernels.matmul.gemm import product, product_scratch
from snugllm.kernels.matmul.gemv import by_token
from snugllm.kernels.operation import Operation
from snugllm.spec.activation import SILU, Activation


@dataclass
class FusedExperts(Operation[Tensor]):
    """The weighted sum of each token's experts. One that has no slot here adds nothing."""

    x: Tensor  # [tokens, hidden]
    routing: Routing
    slot_of: Tensor  # [experts] int32; -1 for an expert that is elsewhere
    gate_up: Matrix  # a stack of [2 * width, hidden], by slot
    down: Matrix  # and of [hidden, width]
    shared: Tensor | None = None  # [tokens, hidden], added to the sum
    into: Tensor | None = None  # It may be `shared` itself. Either may be float32, which is then not rounded.
    activation: Activation = SILU

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return torch.empty_like(self.x) if self.into is None else self.into

    def reference(self, out: Tensor) -> None:
        slots = self.slot_of[self.routing.experts]
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, ranks = torch.where(slots == slot)
            hidden = activate(product(self.x[tokens], self.gate_up[slot]), self.activation)
            result = product(hidden, self.down[slot]).mul_(self.routing.weights[tokens, ranks, None])
            total.index_add_(0, tokens, result)
        out.copy_(total if self.shared is None else total.add_(self.shared))

    def reference_scratch(self) -> int:
        (tokens, hidden), width = self.x.shape, self.down.layout.columns
        held = 4 * tokens * (3 * hidden + width) + 64 * self.routing.experts.numel()
        return held + max(product_scratch(tokens, self.gate_up), product_scratch(tokens, self.down))

    def native(self, out: Tensor) -> None:
        experts, weights = self.routing
        inputs = (self.x, self.shared, experts, self.slot_of, weights, self.gate_up, self.down, *experts.shape)
        native.call("fused_experts", out, *inputs, self.activation, *native.scratch(self.native_scratch()))

    def native_scratch(self) -> int:
        tokens, top_k = self.routing.experts.shape
        return native.experts_scratch(tokens, top_k, self.gate_up.layout, self.down.layout)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        if len(self.down.values) == 0:
            out.zero_() if self.shared is None else out.copy_(self.shared)
        else:
            run = run_ungrouped if by_token(len(out), self.gate_up, self.down) else run_grouped
            run(
                out, self.x, self.routing, self.slot_of, self.gate_up, self.down, self.shared, self.activation, launcher
            )
