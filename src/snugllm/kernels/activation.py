"""The gated activation between an MLP's two matmuls is defined here, once in torch and once in Triton."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher, present
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.soft_cap import capped
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.sizes import ceil_div

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """Return the activation of each row's first half times its second half, in float32."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    match activation.function:
        case "silu":
            activated = torch.nn.functional.silu(gate)
        case "gelu_tanh":
            activated = torch.nn.functional.gelu(gate, approximate="tanh")
        case "clamped_silu" | "clamped_swiglu":
            gate = gate.clamp(max=activation.limit)
            activated = (gate * activation.slope).sigmoid_().mul_(gate)
            del gate
            up = up.clamp(-activation.limit, activation.limit)
            if activation.function == "clamped_swiglu":
                up.add_(1)
        case "situ":
            activated = (gate / activation.limit).tanh_().mul_(activation.limit).mul_(gate.sigmoid())
            up = (up / activation.up_limit).tanh_().mul_(activation.up_limit)
    return activated.mul_(up)


@triton.jit
def activate_tile(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return the activation of `gate` times `up`. Both are float32."""
    if ACTIVATION.function == "silu":
        activated = gate * tl.sigmoid(gate)
    elif ACTIVATION.function == "clamped_silu" or ACTIVATION.function == "clamped_swiglu":
        gate = tl.minimum(gate, ACTIVATION.limit, propagate_nan=tl.PropagateNan.ALL)
        activated = gate * tl.sigmoid(gate * ACTIVATION.slope)
        up = tl.minimum(tl.maximum(up, -ACTIVATION.limit), ACTIVATION.limit)
        if ACTIVATION.function == "clamped_swiglu":
            up += 1
    elif ACTIVATION.function == "situ":
        activated = capped(gate, ACTIVATION.limit) * tl.sigmoid(gate)
        up = capped(up, ACTIVATION.up_limit)
    else:
        tl.static_assert(ACTIVATION.function == "gelu_tanh")
        # (1 + tanh(z)) / 2 is sigmoid(2 * z).
        activated = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)
    return activated * up


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Some results are so small that adding 1 would round them away. There, this series of log(1 + small) is exact.
    logarithm = tl.where(small < 1 / 64, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    return tl.maximum(x, 0) + logarithm


def activation_constants(activation: Activation) -> dict[str, Activation]:
    """Return the constants that give a kernel this activation. SiLU is the default, and so stays out of keys."""
    if activation == SILU:
        return {}
    return {"ACTIVATION": activation}


@dataclass
class GatedActivation(Operation[Tensor]):
    """The result is `activation(gate) * up`, for a dense MLP."""

    gate_up: Tensor  # [tokens, 2 * width]
    activation: Activation = SILU
    weights: Tensor | None = None  # [tokens, any] float32, of which a token's last multiplies its result

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return self.gate_up.new_empty(len(self.gate_up), self.gate_up.shape[1] // 2)

    def reference(self, out: Tensor) -> None:
        activated = activate(self.gate_up, self.activation)
        if self.weights is not None:
            activated.mul_(self.weights[:, -1:])
        out.copy_(activated)

    def reference_scratch(self) -> int:
        return (6 if self.activation.function in ("silu", "gelu_tanh") else 9) * self.gate_up.numel()

    def native(self, out: Tensor) -> None:
        tokens, width = out.shape
        native.call(
            "gated_activation",
            out=out,
            gate_up=self.gate_up,
            weights=self.weights,
            tokens=tokens,
            width=width,
            weights_per_token=0 if self.weights is None else self.weights.shape[1],
            activation=self.activation,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, width = out.shape
        constants = {"WIDTH": width, **activation_constants(self.activation)}
        if self.weights is not None:
            constants["WEIGHTS_PER_TOKEN"] = self.weights.shape[1]
        launcher(
            Launch(
                _gated_activation,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={"out": out, "gate_up": self.gate_up, **present(weights=self.weights)},
                constants=constants,
                tiles=[{"BLOCK": 1024, "num_warps": 4}],
            )
        )


@triton.jit
def _gated_activation(
    out: tl.tensor,
    gate_up: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    weights: tl.tensor = None,
    WEIGHTS_PER_TOKEN: tl.constexpr = 0,
    ACTIVATION: tl.constexpr = SILU,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    take_turn(launch_pdl)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    activated = activate_tile(gate, up, ACTIVATION)
    if weights is not None:
        activated *= tl.load(weights + (token + 1) * WEIGHTS_PER_TOKEN - 1)
    tl.store(out + token * WIDTH + columns, activated, inside)
