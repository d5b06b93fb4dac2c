"""Split-KV decoding shares each token's keys between programs, so that any batch fills the GPU evenly.

A token gets splits in proportion to its length, and at least one. If it has one, that program writes the result. If
it has more, each leaves a partial result with its log-sum-exp (LSE), and a second launch averages them by their share
of the softmax.
"""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, power_of_two
from snugllm.kernels.overlap import await_earlier, let_next_start, take_turn
from snugllm.spec.sizes import ceil_div

MOST_TOKENS = 256
"""One launch takes at most this many tokens, since each of its programs reads all of their lengths."""

PROGRAMS_EACH = 2
"""So many programs fill a multiprocessor. One computes while the other loads, and uneven splits waste less."""

_BLOCK_TOKENS = tl.constexpr(MOST_TOKENS)
_WARP_TOKENS = tl.constexpr(32)  # A warp adds up so many without waiting for the others.
_ALIGNMENT = tl.constexpr(64)  # every split starts at a multiple of this many keys


class Splits(NamedTuple):
    """These are the buffers and counts that a kernel passes on to `find_split` and `store_split`."""

    out: Tensor  # [tokens, heads, width]
    partials: Tensor  # [most splits, heads, width]
    lse: Tensor  # [most splits, heads]
    places: Tensor  # [tokens, 2] a token's first split, and its count of them
    lengths: Tensor  # [tokens]; 0 for padding, which comes last and gets no result
    tokens: int
    wanted: int  # the number of splits that fills the GPU

    @classmethod
    def of(cls, out: Tensor, lengths: Tensor, *, programs: int, programs_per_split: int) -> Self:
        """Allocate the buffers for as many splits as these tokens can get, if so many `programs` fill the GPU."""
        tokens, heads, width = out.shape
        wanted = max(1, programs // programs_per_split)
        most_splits = tokens + wanted
        return cls(
            out=out,
            partials=out.new_empty(most_splits, heads, width),
            lse=out.new_empty(most_splits, heads, dtype=torch.float32),
            places=lengths.new_empty(tokens, 2),
            lengths=lengths,
            tokens=tokens,
            wanted=wanted,
        )

    @property
    def args(self) -> dict[str, Any]:
        """Return the fields by name, for a kernel whose parameters have the same names."""
        return self._asdict()

    def merge(self, launcher: Launcher, tiled_for: int) -> None:
        """Launch the kernel that combines the partial results of each token that has several splits."""
        tokens, heads, width = self.out.shape
        if tiled_for <= FEW_TOKENS:
            block_splits = 64
            block_heads = 1
            block_dim = power_of_two(width, most=64)
        else:
            block_splits = 4
            block_heads = 4
            block_dim = power_of_two(width, most=512)
        launcher(
            Launch(
                _merge_splits,
                grid=lambda tile: (tokens, ceil_div(heads, tile["BLOCK_HEADS"]), ceil_div(width, tile["BLOCK_DIM"])),
                args={
                    "out": self.out,
                    "partials": self.partials,
                    "lse": self.lse,
                    "places": self.places,
                    "lengths": self.lengths,
                },
                constants={"HEADS": heads, "WIDTH": width},
                tiles=[
                    {
                        "BLOCK_SPLITS": block_splits,
                        "BLOCK_HEADS": block_heads,
                        "BLOCK_DIM": block_dim,
                        "num_warps": block_heads,
                    }
                ],
                size_class=tiled_for,
            )
        )


@triton.jit
def _divide_keys(length: tl.tensor, splits_per_key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the number of keys in each of a token's splits, and the number of its splits."""
    fair_share = tl.maximum((length * splits_per_key).to(tl.int32), 1)
    split_keys = tl.maximum(tl.cdiv(length, fair_share * _ALIGNMENT), 1) * _ALIGNMENT
    return split_keys, tl.cdiv(length, split_keys)


@triton.jit
def is_surely_spare(split: tl.tensor, lengths: tl.tensor, wanted: int) -> tl.tensor:
    """Tell, from one length, that a split is spare. There are at most `wanted` more splits than real tokens.

    The first split never is, since its program must wait for the kernel ahead.
    """
    return (split > 0) & (tl.load(lengths + tl.maximum(split - wanted, 0)) == 0)


@triton.jit
def begin_split(tokens: int, launch_pdl: tl.constexpr) -> None:
    """Wait for the queries. One token leaves the GPU so idle that the next GEMV may fetch its weights from now on."""
    if tokens == 1:
        let_next_start(launch_pdl)
    await_earlier(launch_pdl)


@triton.jit
def _find_token(
    split: tl.tensor, lengths: tl.tensor, tokens: int, wanted: int, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a split's token, that token's first split, and the number of splits that one key is worth."""
    every_token = tl.arange(0, BLOCK)
    all_lengths = tl.load(lengths + every_token, mask=every_token < tokens, other=0)
    splits_per_key = (wanted + 0.5) / tl.maximum(tl.sum(all_lengths), 1)
    _, all_counts = _divide_keys(all_lengths, splits_per_key)
    is_earlier = tl.cumsum(all_counts, axis=0) <= split  # for each token, whether all its splits precede this one
    return tl.sum(is_earlier.to(tl.int32)), tl.sum(tl.where(is_earlier, all_counts, 0)), splits_per_key


@triton.jit
def find_split(
    split: tl.tensor, lengths: tl.tensor, tokens: int, wanted: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a split's token, that token's first split and count of splits, and the start and end of the split's keys.

    A launch has spare splits, whose keys end at 0.
    """
    if tokens <= _WARP_TOKENS:
        token, first_split, splits_per_key = _find_token(split, lengths, tokens, wanted, _WARP_TOKENS)
    else:
        token, first_split, splits_per_key = _find_token(split, lengths, tokens, wanted, _BLOCK_TOKENS)
    length = tl.load(lengths + token, mask=token < tokens, other=0)
    split_keys, split_count = _divide_keys(length, splits_per_key)
    start = tl.multiple_of((split - first_split) * split_keys, _ALIGNMENT)
    token = token.to(tl.int64)
    end = tl.minimum(start + split_keys, length)
    return token, first_split, split_count, start, end


@triton.jit
def only_split(token: tl.tensor, lengths: tl.tensor) -> tuple[tl.tensor, tl.tensor, int, int, tl.tensor]:
    """Return what `find_split` does, in a launch that gives each token one split, and so leaves nothing to merge."""
    return token.to(tl.int64), token, 1, 0, tl.load(lengths + token)


@triton.jit
def store_split(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    split: tl.tensor,
    token: tl.tensor,
    first_split: tl.tensor,
    split_count: tl.tensor,
    head: tl.tensor,
    head_mask: tl.tensor,
    acc: tl.tensor,
    exp_sum: tl.tensor,
    running_max: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Finish the online softmax of one split, and store its result and its LSE for the heads in `head_mask`."""
    tl.store(places + 2 * token, first_split)
    tl.store(places + 2 * token + 1, split_count)
    target = out + token * (HEADS * WIDTH) if split_count == 1 else partials + split.to(tl.int64) * (HEADS * WIDTH)
    dim = tl.arange(0, acc.shape[1])[None, :]
    targets = target + head[:, None] * WIDTH + dim
    tl.store(targets, acc * (1 / exp_sum)[:, None], mask=head_mask[:, None] & (dim < WIDTH))
    tl.store(lse + split * HEADS + head, running_max + tl.log2(exp_sum), mask=head_mask)


@triton.jit
def _merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    lengths: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes a block of some heads of one token. It is an online softmax whose scores are the splits' LSEs."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)[:, None, None]
    dim = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, None, :]
    length = tl.load(lengths + token)
    take_turn(launch_pdl)
    first_split = tl.load(places + 2 * token)
    split_count = tl.load(places + 2 * token + 1)
    if (length == 0) | (split_count == 1):
        return

    acc = tl.zeros((BLOCK_HEADS, 1, BLOCK_DIM), tl.float32)
    exp_sum = tl.zeros((BLOCK_HEADS, 1, 1), tl.float32)
    running_max = tl.full((BLOCK_HEADS, 1, 1), -float("inf"), tl.float32)
    for start in range(0, split_count, BLOCK_SPLITS):
        split = start + tl.arange(0, BLOCK_SPLITS)[None, :, None]
        row = (first_split + split).to(tl.int64) * HEADS + head
        split_lse = tl.load(lse + row, mask=split < split_count, other=-float("inf"))
        partial = tl.load(partials + row * WIDTH + dim, mask=(split < split_count) & (dim < WIDTH), other=0.0)

        new_max = tl.maximum(running_max, tl.max(split_lse, axis=1, keep_dims=True))
        weights = tl.exp2(split_lse - new_max)
        rescale = tl.exp2(running_max - new_max)
        acc = acc * rescale + tl.sum(partial.to(tl.float32) * weights, axis=1, keep_dims=True)
        exp_sum = exp_sum * rescale + tl.sum(weights, axis=1, keep_dims=True)
        running_max = new_max
    tl.store(out + (token * HEADS + head) * WIDTH + dim, acc / exp_sum, mask=dim < WIDTH)
