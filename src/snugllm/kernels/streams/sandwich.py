"""Gemma normalises what a block writes as well as what it reads. One operation has all the norms between two blocks."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import normalised, over_rms, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn


@dataclass
class SandwichNorm(Operation[tuple[Tensor, ...]]):
    """It normalises a result, adds that to the residual in place, and normalises the sum for each that reads it.

    The readers are one block, or else an MLP, the experts beside it and their router, whose input is also divided by
    the root of the width. The results of an MLP and of its experts have a norm each, and count as one once added.
    """

    x: Tensor  # [tokens, width]
    residual: Tensor
    post_weight: Tensor  # [width]
    next_weights: Tensor  # [readers, width]
    eps: float
    from_experts: Tensor | None = None  # like `x`
    branch_weights: Tensor | None = None  # [2, width], for `x` and `from_experts`
    layer_scalar: Tensor | None = None  # [1]; multiplies the new residual

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(self.x) for _ in range(len(self.next_weights)))

    def reference(self, out: tuple[Tensor, ...]) -> None:
        self.residual.copy_(self._new_residual())
        unweighted = normalised(self.residual, self.eps)
        scales = (1, 1, self.x.shape[1] ** -0.5)
        for target, weight, scale in zip(out, self.next_weights, scales, strict=False):
            target.copy_((unweighted * weight).mul_(scale))

    def _new_residual(self) -> Tensor:
        result = self.x
        if self.from_experts is not None and self.branch_weights is not None:
            result = rms_norm(self.x, self.branch_weights[0], self.eps)
            result += rms_norm(self.from_experts, self.branch_weights[1], self.eps)
        total = rms_norm(result, self.post_weight, self.eps).add_(self.residual)
        return total if self.layer_scalar is None else total.mul_(self.layer_scalar)

    def reference_scratch(self) -> int:
        return 5 * 4 * self.x.numel()

    def _tensors(self, out: tuple[Tensor, ...]) -> dict[str, Tensor | None]:
        for_experts, for_router = out[1:] or (None, None)
        return {
            "out": out[0],
            "for_experts": for_experts,
            "for_router": for_router,
            "x": self.x,
            "from_experts": self.from_experts,
            "residual": self.residual,
            "branch_weights": self.branch_weights,
            "post_weight": self.post_weight,
            "layer_scalar": self.layer_scalar,
            "next_weights": self.next_weights,
        }

    def native(self, out: tuple[Tensor, ...]) -> None:
        tokens, width = self.x.shape
        native.call("sandwich_norm", **self._tensors(out), tokens=tokens, width=width, eps=self.eps)

    def triton(self, out: tuple[Tensor, ...], launcher: Launcher) -> None:
        tokens, width = self.x.shape
        block = power_of_two(width)
        launcher(
            Launch(
                _sandwich_norm,
                grid=lambda _: (tokens,),
                args={**self._tensors(out), "eps": float(self.eps)},
                constants={"WIDTH": width},
                tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 256, most=16)}],
            )
        )


@triton.jit
def _normalised(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return over_rms(x.to(tl.float32), eps, WIDTH)


@triton.jit
def _sandwich_norm(
    out: tl.tensor,
    for_experts: tl.tensor,
    for_router: tl.tensor,
    x: tl.tensor,
    from_experts: tl.tensor,
    residual: tl.tensor,
    branch_weights: tl.tensor,
    post_weight: tl.tensor,
    layer_scalar: tl.tensor,
    next_weights: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one token. It fetches all the weights while the kernel ahead still runs."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    post_gain = tl.load(post_weight + columns, inside, 0.0)
    next_gain = tl.load(next_weights + columns, inside, 0.0)
    scalar = 1.0 if layer_scalar is None else tl.load(layer_scalar).to(tl.float32)
    if from_experts is not None:
        mlp_post_gain = tl.load(branch_weights + columns, inside, 0.0)
        experts_post_gain = tl.load(branch_weights + WIDTH + columns, inside, 0.0)
    if for_experts is not None:
        experts_gain = tl.load(next_weights + WIDTH + columns, inside, 0.0)
        router_gain = tl.load(next_weights + 2 * WIDTH + columns, inside, 0.0)
    take_turn(launch_pdl)

    result = tl.load(x + row, inside, 0.0)
    before = tl.load(residual + row, inside, 0.0)
    if from_experts is not None:
        beside = tl.load(from_experts + row, inside, 0.0)
        result = _normalised(result, eps, WIDTH) * mlp_post_gain + _normalised(beside, eps, WIDTH) * experts_post_gain
    after = ((before + _normalised(result, eps, WIDTH) * post_gain) * scalar).to(residual.dtype.element_ty)
    tl.store(residual + row, after, inside)

    unweighted = _normalised(after, eps, WIDTH)
    tl.store(out + row, unweighted * next_gain, inside)
    if for_experts is not None:
        tl.store(for_experts + row, unweighted * experts_gain, inside)
        tl.store(for_router + row, unweighted * router_gain * WIDTH**-0.5, inside)
