"""This finds each token's best keys exactly, in two passes over its scores and with no sort.

The first pass deals the scores to many lanes, and keeps each lane's largest. The k-th largest of those is a bound under
the k-th largest score, and few scores more than k reach it. The second pass lists these *candidates*. Both thresholds
are found by bisection, counting the values that reach a trial.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two, present
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start

MOST_CHOSEN = 8192
"""A program holds twice as many values in its registers."""

_NOTHING = tl.constexpr(-(2**31))  # below the rank of any score
_RUN = tl.constexpr(16)  # consecutive scores
_VECTOR = tl.constexpr(4)  # the scores in one load


@dataclass
class ChooseKeys(Operation[Tensor]):
    """List where in the cache the best keys of some consecutive tokens are, in the order of their positions.

    Of equal scores, the earlier wins. A token with few keys takes them all, and the rest of its row is left as it is.
    """

    scores: Tensor  # as `IndexScores` leaves them
    candidates: Tensor  # room for as many int32
    lengths: Tensor  # [step's tokens] int32
    page_starts: Tensor  # [step's tokens] int32, into `pages`
    pages: Tensor
    page_size: int
    first_token: int
    into: Tensor  # [step's tokens, top_k] int32: page * page_size + offset
    # Where keys stand for groups, a token with any of these lists its incomplete group last, in one more column.
    tails: Tensor | None = None  # [step's tokens] int32

    @property
    def _top_k(self) -> int:
        return self.into.shape[1] - (self.tails is not None)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        top_k = self._top_k
        for token, scores in enumerate(self.scores, start=self.first_token):
            length = int(self.lengths[token])
            if length <= top_k:
                positions = torch.arange(length, device=out.device)
            else:
                positions = scores[:length].argsort(descending=True, stable=True)[:top_k].sort().values
            if self.tails is not None and self.tails[token]:
                positions = torch.cat([positions, positions.new_full((1,), length)])
            pages = self.pages[self.page_starts[token] + positions // self.page_size]
            out[token, : len(positions)] = pages * self.page_size + positions % self.page_size

    def reference_scratch(self) -> int:
        return 8 * (3 * self.scores.shape[1] + 8 * self.into.shape[1])

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, row_length = self.scores.shape
        top_k = self._top_k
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
                    **present(tails=self.tails),
                },
                constants={"TOP_K": top_k, "PAGE_SIZE": self.page_size},
                tiles=[{"LANES": lanes, "RUNS": lanes // 8, "num_warps": warps, "num_stages": 1}],
            )
        )


@triton.jit
def _ranks(scores: tl.tensor, position: tl.tensor, loaded: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Load the bits of some scores as *ranks*, which are integers in the same order."""
    bits = tl.load(scores + position, loaded, 0)
    return tl.where(real, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _NOTHING)


@triton.jit
def _consecutive_ranks(scores: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A row has room to the end of its last vector, and loads stay wide if they go that far."""
    return _ranks(scores, position, loaded=position < tl.cdiv(length, _VECTOR) * _VECTOR, real=position < length)


@triton.jit
def _listed_ranks(
    scores: tl.tensor, candidates: tl.tensor, index: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ranks and the positions of some candidates."""
    position = tl.load(candidates + index, index < count, 0)
    return _ranks(scores, position, loaded=index < count, real=index < count), position


@triton.jit
def _count_reaching(
    threshold: tl.tensor, held: tl.tensor, scores: tl.tensor, candidates: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Count the ranks that reach a threshold. The first block of them is `held`, and there is seldom another."""
    BLOCK: tl.constexpr = held.shape[0]
    reaching = tl.sum((held >= threshold).to(tl.int32))
    for first in range(BLOCK, count, BLOCK):
        ranks, _ = _listed_ranks(scores, candidates, first + tl.arange(0, BLOCK), count)
        reaching += tl.sum((ranks >= threshold).to(tl.int32))
    return reaching


@triton.jit
def _find_threshold(
    held: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    reaching: tl.tensor,
    LEAST: tl.constexpr,
    ENOUGH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a threshold that at LEAST so many ranks reach, and how many do. Only ties make that more than ENOUGH.

    No rank is above `high`, and at most so many are `reaching` `low`.
    """
    while (low < high) & (reaching > ENOUGH):
        middle = (low | high) - ((low ^ high) >> 1)  # It rounds up, and cannot overflow.
        reaching_middle = _count_reaching(middle, held, scores, candidates, count)
        is_low = reaching_middle >= LEAST
        low = tl.where(is_low, middle, low)
        high = tl.where(is_low, high, middle - 1)
        reaching = tl.where(is_low, reaching_middle, reaching)
    return low, reaching


@triton.jit
def _list_candidates(
    scores: tl.tensor, candidates: tl.tensor, length: tl.tensor, bound: tl.tensor, RUNS: tl.constexpr
) -> tl.tensor:
    """List the positions of the scores that reach the bound, and return their number.

    Few do, so each run of scores is first reduced to a word that has a bit for each.
    """
    count = tl.zeros((), tl.int32)
    for first in range(0, length, RUNS * _RUN):
        start = first + tl.arange(0, RUNS) * _RUN
        bits = tl.zeros((RUNS,), tl.int32)
        found = tl.zeros((RUNS,), tl.int32)
        for vector in tl.static_range(0, _RUN, _VECTOR):  # A wider load would share each run between threads.
            offset = vector + tl.arange(0, _VECTOR)[None, :]
            reaches = (_consecutive_ranks(scores, start[:, None] + offset, length) >= bound).to(tl.int32)
            bits += tl.sum(reaches << offset, axis=1)
            found += tl.sum(reaches, axis=1)
        place = count + tl.cumsum(found, 0) - found
        count += tl.sum(found)
        for turn in range(tl.max(found)):
            lowest = bits & -bits
            exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(candidates + place + turn, start + exponent, bits != 0)
            bits -= lowest
    tl.debug_barrier()
    return count


@triton.jit
def _places(taken: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the places of those that are taken in a list that goes on at `first`, and that list's new end."""
    ones = taken.to(tl.int32)
    return first + tl.cumsum(ones, 0) - 1, first + tl.sum(ones)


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
    RUNS: tl.constexpr,
    tails: tl.tensor = None,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one token."""
    BLOCK: tl.constexpr = LANES // 2
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    out += token * (TOP_K if tails is None else TOP_K + 1)
    scores += row * row_length
    candidates += row * row_length
    pages += tl.load(page_starts + token)
    length = tl.load(lengths + token)
    index = tl.arange(0, BLOCK)
    await_earlier(launch_pdl)
    if tails is not None:
        has_tail = tl.load(tails + token) > 0
        tl.store(out + tl.minimum(length, TOP_K), _locate(pages, length, has_tail, PAGE_SIZE), has_tail)
    if length <= TOP_K:
        tl.store(out + index, _locate(pages, index, index < length, PAGE_SIZE), index < length)
        return

    largest = tl.full((LANES,), _NOTHING, tl.int32)
    for first in tl.range(0, length, LANES, loop_unroll_factor=2):
        largest = tl.maximum(largest, _consecutive_ranks(scores, first + tl.arange(0, LANES), length))
    high = tl.max(largest)
    low = tl.full((), _NOTHING + 1, tl.int32)
    none = tl.zeros((), tl.int32)
    bound, _ = _find_threshold(largest, scores, candidates, none, low, high, length, TOP_K, TOP_K + TOP_K // 4)

    count = _list_candidates(scores, candidates, length, bound, RUNS)
    held, _ = _listed_ranks(scores, candidates, index, count)
    threshold, reaching = _find_threshold(held, scores, candidates, count, bound, high, count, TOP_K, TOP_K)
    let_next_start(launch_pdl)

    most_ties = tl.full((), TOP_K, tl.int32)  # of the scores that equal the threshold, to be taken
    if reaching > TOP_K:
        above = tl.where(threshold < high, _count_reaching(threshold + 1, held, scores, candidates, count), 0)
        most_ties = TOP_K - above
    ties = none
    chosen = none
    for first in range(0, count, BLOCK):
        ranks, position = _listed_ranks(scores, candidates, first + index, count)
        taken = ranks >= threshold
        if reaching > TOP_K:
            earlier_ties, ties = _places(ranks == threshold, ties)
            taken &= (ranks > threshold) | (earlier_ties < most_ties)
        place, chosen = _places(taken, chosen)
        tl.store(out + place, _locate(pages, position, taken, PAGE_SIZE), taken)
