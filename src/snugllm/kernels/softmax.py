"""The online softmax of every attention kernel, and the merging of its splits.

For each query, `peak` is the largest score so far, `mass` the sum of exp2(score - peak), and `total` the values
summed with those weights. Base 2 is one instruction.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two

LOG2_E = math.log2(math.e)

_MOST_SPLITS = 128
_PROGRAMS_PER_MULTIPROCESSOR = 2
_SPLIT_ALIGNMENT = tl.constexpr(64)


@triton.jit
def fold(
    total: tl.tensor, mass: tl.tensor, peak: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a block of keys. Each query must have seen one by the end of it."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return total, mass * decay + tl.sum(weights, axis=1), new_peak


@dataclass(frozen=True)
class Splits:
    """Each token's keys are split between programs, so that few tokens still fill the GPU."""

    count: int
    partials: Tensor  # [tokens * count, heads, width] each split's own result
    log_masses: Tensor  # [tokens * count, heads]

    @classmethod
    def of(cls, out: Tensor, programs_per_split: int, launcher: Launcher) -> "Splits":
        tokens, heads, width = out.shape
        wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * launcher.gpu.multiprocessors, programs_per_split)
        # Room for at least tokens * count, in a form that grows with tokens, so the largest step bounds it.
        return cls(
            min(_MOST_SPLITS, triton.cdiv(wanted, tokens)),
            out.new_empty(tokens + wanted, heads, width, dtype=torch.float32),
            out.new_empty(tokens + wanted, heads, dtype=torch.float32),
        )

    def merge(self, out: Tensor, lengths: Tensor, launcher: Launcher) -> None:
        tokens, heads, width = out.shape
        launcher(
            Launch(
                _merge_splits,
                grid=lambda tile: (tokens, heads, triton.cdiv(width, tile["BLOCK_DIM"])),
                args=(out, self.partials, self.log_masses, lengths, self.count),
                constants={"HEADS": heads, "WIDTH": width, "MOST_SPLITS": _MOST_SPLITS},
                tiles=[{"BLOCK_SPLITS": 16, "BLOCK_DIM": power_of_two(width, most=128), "num_warps": 1}],
            )
        )


@triton.jit
def split_length(length: tl.tensor, splits: int) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, splits * _SPLIT_ALIGNMENT), 1) * _SPLIT_ALIGNMENT


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    lengths: tl.tensor,
    splits: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Average one head's splits by their share of the softmax. Padding, which has none, gets zeros."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    length = tl.load(lengths + token)
    used = tl.cdiv(length, split_length(length, splits))
    first_row = token * splits * HEADS + head

    every = tl.arange(0, MOST_SPLITS)
    log_mass = tl.load(log_masses + first_row + every * HEADS, every < used, -1e30)
    peak = tl.max(log_mass)
    merged = tl.zeros((BLOCK_DIM,), tl.float32)
    for first in range(0, used, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        row = first_row + split * HEADS
        share = tl.exp2(tl.load(log_masses + row, split < used, -1e30) - peak)
        partial = tl.load(partials + row * WIDTH + dim[None, :], (split < used) & (dim < WIDTH)[None, :], 0.0)
        merged += tl.sum(partial * share, axis=0)
    tl.store(out + (token * HEADS + head) * WIDTH + dim, merged / tl.sum(tl.exp2(log_mass - peak)), dim < WIDTH)
