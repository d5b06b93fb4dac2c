"""The gated SiLU between a dense MLP's two products."""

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


def gated_silu(gate_up: Tensor) -> Tensor:
    """In float32."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).mul_(up)


@dataclass
class GatedSilu(Operation[Tensor]):
    gate_up: Tensor  # [tokens, 2 * width]

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return self.gate_up.new_empty(len(self.gate_up), self.gate_up.shape[1] // 2)

    def reference(self, out: Tensor) -> None:
        out.copy_(gated_silu(self.gate_up))

    def reference_scratch(self) -> int:
        return 6 * self.gate_up.numel()

    def native(self, out: Tensor) -> None:
        native.call("gated_silu", out, self.gate_up, *out.shape)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, width = out.shape
        launcher(
            Launch(
                _gated_silu,
                grid=lambda tile: (tokens, triton.cdiv(width, tile["BLOCK"])),
                args=(out, self.gate_up),
                constants={"WIDTH": width},
                tiles=[{"BLOCK": 1024, "num_warps": 4}],
            )
        )


@triton.jit
def _gated_silu(
    out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr = False
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    take_turn(launch_pdl)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
