"""The residual add and RMSNorm are one operation."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher, power_of_two, switches
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn


def normalised(x: Tensor, eps: float) -> Tensor:
    """Return `x` over the root mean square of its last dimension, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, zero_centred: bool = False) -> Tensor:
    """Return `x` normalised and weighted, in float32. A `zero_centred` norm multiplies by 1 + weight."""
    return normalised(x, eps).mul_(1 + weight.float() if zero_centred else weight)


@triton.jit
def over_rms(rows: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Return float32 rows, which have zeros past their width, each over its root mean square."""
    return rows * tl.rsqrt(tl.sum(rows * rows, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def layer_normed(rows: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the LayerNorm of float32 rows that have zeros past their width."""
    dim = tl.arange(0, rows.shape[1])[None, :]
    rows = tl.where(dim < WIDTH, rows - tl.sum(rows, axis=1, keep_dims=True) / WIDTH, 0.0)
    rows = over_rms(rows, eps, WIDTH)
    return rows * tl.load(weight + dim, dim < WIDTH, 0.0) + tl.load(bias + dim, dim < WIDTH, 0.0)


@dataclass
class AddRmsNorm(Operation[Tensor]):
    """It adds `scale * x` to the residual in place, and normalises that. Without a residual it normalises `x`."""

    x: Tensor  # [tokens, width]
    residual: Tensor | None
    weight: Tensor  # [width]
    eps: float
    scale: float = 1.0
    zero_centred: bool = False

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return torch.empty_like(self.x)

    def reference(self, out: Tensor) -> None:
        total = self.x
        if self.residual is not None:
            total = self.residual.copy_(self.residual.float().add(self.x, alpha=self.scale))
        out.copy_(rms_norm(total, self.weight, self.eps, zero_centred=self.zero_centred))

    def reference_scratch(self) -> int:
        return 4 * 4 * self.x.numel()

    def native(self, out: Tensor) -> None:
        tokens, width = self.x.shape
        native.call(
            "add_rms_norm",
            out=out,
            x=self.x,
            residual=self.residual,
            weight=self.weight,
            tokens=tokens,
            width=width,
            zero_centred=self.zero_centred,
            eps=self.eps,
            scale=self.scale,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, width = self.x.shape
        block = power_of_two(width)
        launcher(
            Launch(
                _add_rms_norm,
                grid=lambda _: (tokens,),
                args={
                    "out": out,
                    "x": self.x,
                    "residual": self.residual,
                    "weight": self.weight,
                    "eps": float(self.eps),
                    "scale": float(self.scale),
                },
                constants={"WIDTH": width, **switches(ZERO_CENTRED=self.zero_centred)},
                tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 256, most=16)}],
            )
        )


@triton.jit
def _add_rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ZERO_CENTRED: tl.constexpr = False,
    launch_pdl: tl.constexpr = False,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside)
    if ZERO_CENTRED:
        gain = 1 + gain.to(tl.float32)
    take_turn(launch_pdl)
    total = tl.load(x + row, inside, 0.0).to(tl.float32)
    if residual is not None:
        stored = (tl.load(residual + row, inside, 0.0).to(tl.float32) + scale * total).to(residual.dtype.element_ty)
        tl.store(residual + row, stored, inside)
        total = stored.to(tl.float32)
    tl.store(out + row, over_rms(total, eps, WIDTH) * gain.to(tl.float32), inside)
