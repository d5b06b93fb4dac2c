"""Attention reads a calibrated fp8 cache as if it had no scales, and this applies them outside."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div


@dataclass
class ScaleHeads(Operation[Tensor]):
    """Multiply each query head by the scale of the KV head that it reads."""

    x: Tensor  # [tokens, heads, head_dim]
    scales: Tensor  # [sides, kv_heads] float32
    side: int  # the row of `scales` that applies

    def output(self) -> Tensor:
        return torch.empty_like(self.x)

    def reference(self, out: Tensor) -> None:
        scales = self.scales[self.side, :, None]
        out.copy_((self.x.view(len(out), len(scales), -1).float() * scales).view_as(out))

    def reference_scratch(self) -> int:
        return 2 * 4 * self.x.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, head_dim = out.shape
        width = heads * head_dim
        launcher(
            Launch(
                _scale_heads,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={"out": out, "x": self.x, "scales": self.scales},
                constants={"WIDTH": width, "KV_HEADS": self.scales.shape[1], "SIDE": self.side},
                tiles=[{"BLOCK": 1024, "num_warps": 4}],
            )
        )


@triton.jit
def _scale_heads(
    out: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(scales + SIDE * KV_HEADS + columns // (WIDTH // KV_HEADS), inside, 1.0)
    take_turn(launch_pdl)
    tl.store(out + offsets, tl.load(x + offsets, inside, 0.0).to(tl.float32) * scale, inside)
