"""This finds each token's best keys exactly, in two passes over its scores and with no sort.

The first pass deals the scores to many lanes, and keeps each lane's largest. The k-th largest of those is a bound under
the k-th largest score, and few scores more than k reach it. The second pass lists these *candidates*. Both thresholds
are found bit by bit, by counting the values that reach a trial.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start

MOST_CHOSEN = 8192
"""A program holds twice as many values in its registers."""

_NOTHING = tl.constexpr(-(2**31))  # below the rank of any score


@dataclass
class ChooseKeys(Operation[Tensor]):
    """List where in the cache the best keys of some consecutive tokens are, in the order of their positions.

    Of equal scores, the earlier wins. A token with few keys takes them all, and the rest of its row is left as it is.
    """

    scores: Tensor  # as `IndexScores` leaves them. They are overwritten.
    candidates: Tensor  # room for as many int32
    lengths: Tensor  # [step's tokens] int32
    page_starts: Tensor  # [step's tokens] int32, into `pages`
    pages: Tensor
    page_size: int
    first_token: int
    into: Tensor  # [step's tokens, top_k] int32: page * page_size + offset

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        top_k = out.shape[1]
        for token, scores in enumerate(self.scores, start=self.first_token):
            length = int(self.lengths[token])
            if length <= top_k:
                positions = torch.arange(length, device=out.device)
            else:
                positions = scores[:length].argsort(descending=True, stable=True)[:top_k].sort().values
            pages = self.pages[self.page_starts[token] + positions // self.page_size]
            out[token, : len(positions)] = pages * self.page_size + positions % self.page_size

    def reference_scratch(self) -> int:
        return 8 * (3 * self.scores.shape[1] + 8 * self.into.shape[1])

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, row_length = self.scores.shape
        top_k = out.shape[1]
        lanes = power_of_two(4 * top_k, least=128, most=2 * MOST_CHOSEN)
        warps = power_of_two(lanes // 512, most=16)
        launcher(
            Launch(
                _choose_keys,
                grid=lambda _: (tokens,),
                args={
                    "out": out,
                    "scores": self.scores.view(torch.int32),
                    "candidates": self.candidates,
                    "lengths": self.lengths,
                    "page_starts": self.page_starts,
                    "pages": self.pages,
                    "first_token": self.first_token,
                    "row_length": row_length,
                },
                constants={"TOP_K": top_k, "PAGE_SIZE": self.page_size},
                tiles=[{"LANES": lanes, "BLOCK": lanes // 2, "num_warps": warps, "num_stages": 1}],
            )
        )


@triton.jit
def _load_ranks(scores: tl.tensor, first: int, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Load a block of scores as *ranks*, which are integers in the same order."""
    position = first + tl.arange(0, BLOCK)
    bits = tl.load(scores + position, position < tl.multiple_of(tl.cdiv(length, 4) * 4, 4), 0)  # in whole vectors
    return tl.where(position < length, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _NOTHING)


@triton.jit
def _count_reaching(threshold: tl.tensor, held: tl.tensor, ranks: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Count the ranks that reach a threshold. The first block of them is `held`, and it is seldom not the only one."""
    BLOCK: tl.constexpr = held.shape[0]
    reaching = tl.sum((held >= threshold).to(tl.int32))
    for first in range(BLOCK, count, BLOCK):
        place = first + tl.arange(0, BLOCK)
        reaching += tl.sum((tl.load(ranks + place, place < count, _NOTHING) >= threshold).to(tl.int32))
    return reaching


@triton.jit
def _find_threshold(
    held: tl.tensor, ranks: tl.tensor, count: tl.tensor, LEAST: tl.constexpr, ENOUGH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a threshold that at LEAST so many ranks reach, and how many do. Only ties make that more than ENOUGH."""
    threshold = tl.full((), _NOTHING, tl.int32)
    reaching = tl.full((), 2**31 - 1, tl.int32)
    bit = tl.full((), 31, tl.int32)
    while (bit >= 0) & (reaching > ENOUGH):
        trial = threshold ^ (1 << bit)
        reaching_trial = _count_reaching(trial, held, ranks, count)
        threshold = tl.where(reaching_trial >= LEAST, trial, threshold)
        reaching = tl.where(reaching_trial >= LEAST, reaching_trial, reaching)
        bit -= 1
    return threshold, reaching


@triton.jit
def _places(taken: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the places of those that are taken in a list that goes on at `first`, and that list's new end."""
    ones = taken.to(tl.int32)
    return first + tl.cumsum(ones, 0) - 1, first + tl.sum(ones)


@triton.jit
def _list_candidates(
    scores: tl.tensor,
    candidates: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """List the candidates' positions, put their ranks in place of the first scores, and return their number."""
    count = tl.zeros((), tl.int32)
    largest = tl.full((LANES,), _NOTHING, tl.int32)
    for first in tl.range(0, length, LANES, loop_unroll_factor=2):
        largest = tl.maximum(largest, _load_ranks(scores, first, length, LANES))
    bound, _ = _find_threshold(largest, scores, count, TOP_K, TOP_K + TOP_K // 4)

    following = _load_ranks(scores, 0, length, BLOCK)
    for first in range(0, length, BLOCK):
        ranks = following
        following = _load_ranks(scores, first + BLOCK, length, BLOCK)
        # All threads have their ranks before they meet for the sums, so no store overtakes a load.
        place, count = _places(ranks >= bound, count)
        tl.store(scores + place, ranks, ranks >= bound)
        tl.store(candidates + place, first + tl.arange(0, BLOCK), ranks >= bound)
    tl.debug_barrier()
    return count


@triton.jit
def _locate(pages: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(pages + position // PAGE_SIZE, mask, 0) * PAGE_SIZE + position % PAGE_SIZE


@triton.jit(do_not_specialize=["first_token"])
def _choose_keys(
    out: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    first_token: int,
    row_length: int,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one token."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    out += token * TOP_K
    scores += row * row_length
    candidates += row * row_length
    pages += tl.load(page_starts + token)
    length = tl.load(lengths + token)
    lane = tl.arange(0, BLOCK)
    await_earlier(launch_pdl)
    if length <= TOP_K:
        tl.store(out + lane, _locate(pages, lane, lane < length, PAGE_SIZE), lane < length)
        return

    count = _list_candidates(scores, candidates, length, TOP_K, LANES, BLOCK)
    held = tl.load(scores + lane, lane < count, _NOTHING)
    threshold, reaching = _find_threshold(held, scores, count, TOP_K, TOP_K)
    let_next_start(launch_pdl)

    # The last of those that equal the threshold are left out, if there are too many. So this goes backwards.
    surplus = reaching - TOP_K
    ties = tl.zeros((), tl.int32)
    chosen = tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        index = count - 1 - first - lane
        ranks = tl.load(scores + index, index >= 0, _NOTHING)
        position = tl.load(candidates + index, index >= 0, 0)
        taken = ranks >= threshold
        if ties < surplus:
            later_ties, ties = _places(ranks == threshold, ties)
            taken &= (ranks > threshold) | (later_ties >= surplus)
        place, chosen = _places(taken, chosen)
        tl.store(out + TOP_K - 1 - place, _locate(pages, position, taken, PAGE_SIZE), taken)
