"""The gated activation between an MLP's two matmuls is defined here, once in torch and once in Triton."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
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
    return activated.mul_(up)


@triton.jit
def activate_tile(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return the activation of `gate` times `up`. Both are float32."""
    if ACTIVATION.function == "silu":
        activated = gate * tl.sigmoid(gate)
    else:
        tl.static_assert(ACTIVATION.function == "gelu_tanh")
        # (1 + tanh(z)) / 2 is sigmoid(2 * z).
        activated = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)
    return activated * up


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

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return self.gate_up.new_empty(len(self.gate_up), self.gate_up.shape[1] // 2)

    def reference(self, out: Tensor) -> None:
        out.copy_(activate(self.gate_up, self.activation))

    def reference_scratch(self) -> int:
        return 6 * self.gate_up.numel()

    def native(self, out: Tensor) -> None:
        tokens, width = out.shape
        native.call(
            "gated_activation", out=out, gate_up=self.gate_up, tokens=tokens, width=width, activation=self.activation
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, width = out.shape
        launcher(
            Launch(
                _gated_activation,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={"out": out, "gate_up": self.gate_up},
                constants={"WIDTH": width, **activation_constants(self.activation)},
                tiles=[{"BLOCK": 1024, "num_warps": 4}],
            )
        )


@triton.jit
def _gated_activation(
    out: tl.tensor,
    gate_up: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr = SILU,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    take_turn(launch_pdl)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activate_tile(gate, up, ACTIVATION), inside)
