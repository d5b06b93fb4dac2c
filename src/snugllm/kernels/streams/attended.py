"""Attention over residuals gives a block a weighted mean of the sums that earlier runs of layers have left."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import normalised, over_rms, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn


@dataclass
class AttendToResiduals(Operation[Tensor]):
    """It adds `x` to the last residual in place, mixes each token's residuals, and normalises that.

    A residual's score is `query` times its RMSNorm, and the mix weighs the residuals by the softmax of their scores.
    """

    x: Tensor  # [tokens, width]
    residuals: Tensor  # [count, tokens, width]
    is_first: bool  # If so, the last residual holds nothing yet, and becomes `x`.
    query: Tensor  # [width]
    key_weight: Tensor  # [width], of the norm that the scores take
    weight: Tensor  # [width], of the norm of the mix
    eps: float

    def output(self) -> Tensor:
        return torch.empty_like(self.x)

    def reference(self, out: Tensor) -> None:
        last = self.residuals[-1]
        last.copy_(self.x if self.is_first else last.float().add(self.x))
        query = self.query.float() * self.key_weight
        scores = torch.stack([normalised(residual, self.eps) @ query for residual in self.residuals])
        mix = torch.zeros_like(self.x, dtype=torch.float32)
        for residual, shares in zip(self.residuals, scores.softmax(0), strict=True):
            mix.addcmul_(residual, shares[:, None])
        out.copy_(rms_norm(mix, self.weight, self.eps))

    def reference_scratch(self) -> int:
        count, tokens, width = self.residuals.shape
        return 4 * (4 * tokens * width + 3 * count * tokens + 3 * width)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        count, tokens, width = self.residuals.shape
        block = power_of_two(width)
        launcher(
            Launch(
                _attend_to_residuals,
                grid=lambda _: (tokens,),
                args={
                    "out": out,
                    "x": self.x,
                    "residuals": self.residuals,
                    "query": self.query,
                    "key_weight": self.key_weight,
                    "weight": self.weight,
                    "earlier": count - 1,
                    "is_first": int(self.is_first),
                    "eps": float(self.eps),
                },
                constants={"WIDTH": width},
                tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 512, most=16)}],
            )
        )


@triton.jit
def _score(residual: tl.tensor, query: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Both sums share one reduction, so that the warps meet only once."""
    product, squares = tl.sum(tl.join(residual * query, residual * residual), 0).split()
    return product * tl.rsqrt(squares / WIDTH + eps)


@triton.jit(do_not_specialize=["earlier", "is_first"])
def _attend_to_residuals(
    out: tl.tensor,
    x: tl.tensor,
    residuals: tl.tensor,
    query: tl.tensor,
    key_weight: tl.tensor,
    weight: tl.tensor,
    earlier: int,
    is_first: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one token through an online softmax, and so reads each residual once."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    stride = tl.num_programs(0).to(tl.int64) * WIDTH
    scorer = tl.load(query + columns, inside, 0.0).to(tl.float32) * tl.load(key_weight + columns, inside, 0.0)
    gain = tl.load(weight + columns, inside, 0.0)
    take_turn(launch_pdl)

    last = residuals + earlier * stride + row
    following = tl.load(residuals + row, inside & (earlier > 0), 0.0)
    before = tl.load(last, inside & (is_first == 0), 0.0).to(tl.float32)
    stored = (before + tl.load(x + row, inside, 0.0)).to(residuals.dtype.element_ty)
    tl.store(last, stored, inside)

    total = stored.to(tl.float32)
    running_max = _score(total, scorer, eps, WIDTH)
    exp_sum = tl.full((), 1.0, tl.float32)
    for index in range(1, earlier + 1):
        residual = following.to(tl.float32)
        following = tl.load(residuals + index * stride + row, inside & (index < earlier), 0.0)
        score = _score(residual, scorer, eps, WIDTH)
        new_max = tl.maximum(running_max, score)
        rescale = tl.exp(running_max - new_max)
        share = tl.exp(score - new_max)
        total = total * rescale + residual * share
        exp_sum = exp_sum * rescale + share
        running_max = new_max
    mix = total / exp_sum
    tl.store(out + row, over_rms(mix, eps, WIDTH) * gain.to(tl.float32), inside)
