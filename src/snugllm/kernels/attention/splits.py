"""Sharing the keys of decoding tokens between programs, so that any batch fills the GPU evenly.

A token gets splits in proportion to its length, and at least one. With one, its program writes the result. With
more, each leaves its own, and a second launch averages them by their share of the softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, power_of_two, size_class
from snugllm.kernels.overlap import take_turn
from snugllm.spec.machine import Gpu

MOST_TOKENS = 256
"""In one launch, whose programs each read all of the lengths."""

_BLOCK_TOKENS = tl.constexpr(MOST_TOKENS)
_ALIGNMENT = tl.constexpr(64)


class Splits(NamedTuple):
    """The arguments that a kernel passes on to `find_split` and `store_split`."""

    out: Tensor  # [tokens, heads, width]
    partials: Tensor  # [most splits, heads, width]
    lse: Tensor  # [most splits, heads]
    places: Tensor  # [tokens, 2] a token's first split, and its count of them
    lengths: Tensor  # [tokens]; 0 for padding, whose result is zeros
    tokens: int
    wanted: int  # splits that fill the GPU

    @classmethod
    def of(cls, out: Tensor, lengths: Tensor, programs_per_split: int, gpu: Gpu) -> "Splits":
        """Many tokens do not divide the multiprocessors evenly, and twice the programs halve what that wastes."""
        tokens, heads, width = out.shape
        wanted = max(1, (1 if tokens <= FEW_TOKENS else 2) * gpu.multiprocessors // programs_per_split)
        partials = out.new_empty(tokens + wanted, heads, width)
        lse = out.new_empty(tokens + wanted, heads, dtype=torch.float32)
        return cls(out, partials, lse, lengths.new_empty(tokens, 2), lengths, tokens, wanted)

    def merge(self, launcher: Launcher) -> None:
        tokens, heads, width = self.out.shape
        splits, dims = (64, 64) if tokens <= FEW_TOKENS else (8, 512)
        launcher(
            Launch(
                _merge_splits,
                grid=lambda tile: (tokens, heads, triton.cdiv(width, tile["BLOCK_DIM"])),
                args=(self.out, self.partials, self.lse, self.places),
                constants={"HEADS": heads, "WIDTH": width},
                tiles=[{"BLOCK_SPLITS": splits, "BLOCK_DIM": power_of_two(width, most=dims), "num_warps": 1}],
                size_class=size_class(tokens),
            )
        )


@triton.jit
def _cut(length: tl.tensor, splits_per_key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys in each of a token's splits, and their count."""
    fair = tl.maximum((length * splits_per_key).to(tl.int32), 1)
    keys = tl.maximum(tl.cdiv(length, fair * _ALIGNMENT), 1) * _ALIGNMENT
    return keys, tl.maximum(tl.cdiv(length, keys), 1)


@triton.jit
def find_split(
    split: tl.tensor, lengths: tl.tensor, tokens: int, wanted: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A split's token, that token's first split and count, and the split's keys. A spare one is past `tokens`."""
    every = tl.arange(0, _BLOCK_TOKENS)
    all_lengths = tl.load(lengths + every, every < tokens, 0)
    splits_per_key = (wanted + 0.5) / tl.maximum(tl.sum(all_lengths), 1)
    _, counts = _cut(all_lengths, splits_per_key)
    passed = tl.cumsum(counts, axis=0) <= split
    token, first = tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, counts, 0))
    length = tl.load(lengths + token, token < tokens, 0)
    keys, count = _cut(length, splits_per_key)
    start = tl.multiple_of((split - first) * keys, _ALIGNMENT)
    return token.to(tl.int64), first, count, start, tl.minimum(start + keys, length)


@triton.jit
def store_split(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    split: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    total: tl.tensor,
    mass: tl.tensor,
    peak: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The online softmax of one split, for the `real` ones of these heads."""
    tl.store(places + 2 * token, first)
    tl.store(places + 2 * token + 1, count)
    target = out + token * (HEADS * WIDTH) if count == 1 else partials + split.to(tl.int64) * (HEADS * WIDTH)
    dim = tl.arange(0, total.shape[1])[None, :]
    mass = tl.maximum(mass, 1.0)  # Only padding has less.
    tl.store(target + head[:, None] * WIDTH + dim, total * (1 / mass)[:, None], real[:, None] & (dim < WIDTH))
    tl.store(lse + split * HEADS + head, peak + tl.log2(mass), real)


@triton.jit
def _merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    take_turn(launch_pdl)
    first, count = tl.load(places + 2 * token), tl.load(places + 2 * token + 1)
    if count == 1:
        return
    total, mass, peak = tl.zeros((BLOCK_DIM,), tl.float32), 0.0, -float("inf")
    for start in range(0, count, BLOCK_SPLITS):
        split = start + tl.arange(0, BLOCK_SPLITS)[:, None]
        row = (first + split).to(tl.int64) * HEADS + head
        row_lse = tl.load(lse + row, split < count, -float("inf"))
        partial = tl.load(partials + row * WIDTH + dim[None, :], (split < count) & (dim < WIDTH)[None, :], 0.0)
        new_peak = tl.maximum(peak, tl.max(row_lse))
        share, decay = tl.exp2(row_lse - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(partial.to(tl.float32) * share, axis=0)
        mass, peak = mass * decay + tl.sum(share), new_peak
    tl.store(out + (token * HEADS + head) * WIDTH + dim, total / mass, dim < WIDTH)
