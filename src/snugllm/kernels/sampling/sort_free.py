"""These kernels sample a token from each row of logits on a GPU, without a sort.

A token's *weight* is its probability divided by that of the likeliest token. Top-k and top-p each keep the tokens whose
weight reaches some *threshold*. Floats from 0 to 1 are ordered like their 30 low bits, so a radix search finds a
threshold five bits at a time. The launches are, in order:

1. `_block_maxima` finds the largest logit in each block of a row.
2. `_threshold_round` runs six times for top-k, and six times for top-p. In a round, each program adds up what its
   block has at or above each of 32 candidate thresholds: the number of tokens for top-k, and their weights for top-p.
   The next round starts by choosing among the candidates. One last round applies min-p, and weighs what is left.
3. `_pick_token` uses the row's random number to pick a block, and then a token in it.

Sums are always taken in the same order, so a seed always gives the same tokens.
"""

from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import NO_TOKEN

_LARGEST_BLOCK = 2048
_NO_TOKEN = tl.constexpr(NO_TOKEN)

_ROUND_BITS = tl.constexpr(5)
_CANDIDATES = tl.constexpr(2**_ROUND_BITS.value)
_ROUNDS = tl.constexpr(30 // _ROUND_BITS.value)  # for one threshold
_LAST_ROUND = tl.constexpr(2 * _ROUNDS.value)  # the number of the round after those of top-k and top-p

# These are the columns of a row of settings.
_SETTINGS_WIDTH = tl.constexpr(len(SampleSettings._fields))
_TEMPERATURE = tl.constexpr(SampleSettings._fields.index("temperature"))
_TOP_K = tl.constexpr(SampleSettings._fields.index("top_k"))
_TOP_P = tl.constexpr(SampleSettings._fields.index("top_p"))
_MIN_P = tl.constexpr(SampleSettings._fields.index("min_p"))
_UNIFORM = tl.constexpr(SampleSettings._fields.index("uniform"))

# These are the columns of a row of the search's state.
_STATE_WIDTH = tl.constexpr(4)
_THRESHOLD = tl.constexpr(0)  # the least weight that the finished searches keep
_FOUND_BITS = tl.constexpr(1)  # the bits so far of the threshold that is being searched for
_TARGET = tl.constexpr(2)  # the sum that this threshold must keep


class _RoundBuffers(NamedTuple):
    """One round writes these, and the next launch reads them."""

    sums: Tensor  # [rows, blocks, candidates]
    state: Tensor  # [rows, state's width]

    @classmethod
    def allocate(cls, logits: Tensor, blocks: int) -> Self:
        rows = len(logits)
        sums = logits.new_empty(rows, blocks, _CANDIDATES.value)
        state = logits.new_empty(rows, _STATE_WIDTH.value)
        return cls(sums=sums, state=state)


def sample_tokens(
    out: Tensor, logits: Tensor, settings: Tensor, launcher: Launcher, *, randomise: bool, truncate: bool
) -> None:
    """Write a token for each row to `out`.

    Without `randomise`, every row is greedy. Without `truncate`, no row has a top-k or a top-p.
    """
    rows, vocab = logits.shape
    block = power_of_two(vocab, most=_LARGEST_BLOCK)
    blocks = ceil_div(vocab, block)
    padded_blocks = power_of_two(blocks)

    def launch(kernel: triton.JITFunction, programs_per_row: int, **args: Tensor | int) -> None:
        launcher(
            Launch(
                kernel,
                grid=lambda _: (programs_per_row, rows),
                args=args,
                constants={"VOCAB": vocab, "BLOCK": block, "PADDED_BLOCKS": padded_blocks},
                tiles=[{"num_warps": 4}],
            )
        )

    maxima = logits.new_empty(rows, padded_blocks)
    launch(_block_maxima, programs_per_row=blocks, maxima=maxima, logits=logits)

    earlier = _RoundBuffers.allocate(logits, padded_blocks)
    later = _RoundBuffers.allocate(logits, padded_blocks)
    if randomise:
        first_round = 0 if truncate else _LAST_ROUND.value
        for round_number in range(first_round, _LAST_ROUND.value + 1):
            launch(
                _threshold_round,
                programs_per_row=blocks,
                sums=later.sums,
                state=later.state,
                earlier_sums=earlier.sums,
                earlier_state=earlier.state,
                logits=logits,
                maxima=maxima,
                settings=settings,
                round_number=round_number,
                first_round=first_round,
            )
            earlier, later = later, earlier

    launch(
        _pick_token,
        programs_per_row=1,
        out=out,
        sums=earlier.sums,
        state=earlier.state,
        logits=logits,
        maxima=maxima,
        settings=settings,
        randomise=int(randomise),
    )


@triton.jit
def _load_block(logits: tl.tensor, block: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Load one block of the logits of this program's row."""
    token = block * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(1).to(tl.int64)
    return tl.load(logits + row * VOCAB + token, mask=token < VOCAB, other=-float("inf"))


@triton.jit
def _load_maxima(maxima: tl.tensor, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr) -> tl.tensor:
    """Load the largest logit of each block of this program's row."""
    block = tl.arange(0, PADDED_BLOCKS)
    row = tl.program_id(1)
    return tl.load(maxima + row * PADDED_BLOCKS + block, mask=block < BLOCKS, other=-float("inf"))


@triton.jit
def _weights(logits: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Return the tokens' weights, with 0 for those that are under `threshold` or are NaN."""
    weights = tl.exp((logits - max_logit) / temperature)
    return tl.where(weights >= threshold, weights, 0.0)


@triton.jit
def _shift(round_number: int) -> tl.tensor:
    """Return the position of the lowest bit that a round decides."""
    return (_ROUNDS - 1 - round_number % _ROUNDS) * _ROUND_BITS


@triton.jit
def _block_maxima(
    maxima: tl.tensor,
    logits: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program stores the largest logit of one block. NaN counts as infinity, since a maximum would pass over it."""
    take_turn(launch_pdl)
    block = tl.program_id(0)
    values = _load_block(logits, block, VOCAB, BLOCK)
    largest = tl.max(tl.where(values == values, values, float("inf")))
    row = tl.program_id(1)
    tl.store(maxima + row * PADDED_BLOCKS + block, largest)


@triton.jit(do_not_specialize=["round_number", "first_round"])
def _threshold_round(
    sums: tl.tensor,
    state: tl.tensor,
    earlier_sums: tl.tensor,
    earlier_state: tl.tensor,
    logits: tl.tensor,
    maxima: tl.tensor,
    settings: tl.tensor,
    round_number: int,
    first_round: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one block of one row. All of a row's programs come to the same state, and the first stores it."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    block = tl.program_id(0)
    row = tl.program_id(1)
    candidate = tl.arange(0, _CANDIDATES)
    settings += row * _SETTINGS_WIDTH
    temperature = tl.load(settings + _TEMPERATURE)
    top_k = tl.load(settings + _TOP_K)
    top_p = tl.load(settings + _TOP_P)
    take_turn(launch_pdl)
    if temperature == 0:
        return

    # Choose the highest of the previous round's candidates that keeps enough.
    threshold = 0.0
    found_bits = 0
    target = top_k
    if round_number > first_round:
        earlier_state += _STATE_WIDTH * row
        threshold = tl.load(earlier_state + _THRESHOLD)
        target = tl.load(earlier_state + _TARGET)
        every_block = tl.arange(0, PADDED_BLOCKS)[:, None]
        block_sums = earlier_sums + (row * PADDED_BLOCKS + every_block) * _CANDIDATES + candidate
        kept = tl.sum(tl.load(block_sums, mask=every_block < BLOCKS, other=0.0), axis=0)
        if round_number == _ROUNDS + 1:  # The first round of top-p has weighed all that top-k keeps.
            target = top_p * tl.max(kept)
        highest = tl.max(tl.where((kept >= target) & (kept > 0), candidate, 0))
        found_bits = tl.load(earlier_state + _FOUND_BITS).to(tl.int32, bitcast=True)
        found_bits += highest << _shift(round_number - 1)

    if round_number % _ROUNDS == 0:  # A search has ended, and the next begins.
        threshold = tl.maximum(threshold, tl.cast(found_bits, tl.float32, bitcast=True))
        found_bits = 0
    if round_number == _LAST_ROUND:
        threshold = tl.maximum(threshold, tl.load(settings + _MIN_P))
    if block == 0:
        tl.store(state + _STATE_WIDTH * row + _THRESHOLD, threshold)
        tl.store(state + _STATE_WIDTH * row + _FOUND_BITS, tl.cast(found_bits, tl.float32, bitcast=True))
        tl.store(state + _STATE_WIDTH * row + _TARGET, target)

    # Add up what each of this round's candidates keeps. Zeros leave the threshold at 0 for a row that wants none.
    candidate_sums = tl.zeros((_CANDIDATES,), tl.float32)
    is_wanted = tl.where(round_number < _ROUNDS, top_k > 0, (top_p < 1) | (round_number == _LAST_ROUND))
    if is_wanted:
        max_logit = tl.max(_load_maxima(maxima, BLOCKS, PADDED_BLOCKS))
        weights = _weights(_load_block(logits, block, VOCAB, BLOCK), max_logit, temperature, threshold)
        candidate_bits = found_bits + (candidate << _shift(round_number))
        is_kept = (weights[None, :] >= candidate_bits.to(tl.float32, bitcast=True)[:, None]).to(tl.float32)
        amounts = tl.where(round_number < _ROUNDS, 1.0, weights)  # Top-k counts tokens, and top-p weighs them.
        candidate_sums = tl.sum(is_kept * amounts[None, :], axis=1)
    tl.store(sums + (row * PADDED_BLOCKS + block) * _CANDIDATES + candidate, candidate_sums)


@triton.jit
def _locate(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lay the weights end to end, and return the index of the one that covers `target`, and how far into it that is.

    Rounding never makes it one whose weight is 0.
    """
    index = tl.arange(0, weights.shape[0])
    before = tl.cumsum(weights, axis=0) - weights
    first_nonzero = tl.min(tl.where(weights > 0, index, weights.shape[0] - 1))
    found = tl.max(tl.where((weights > 0) & (before <= target), index, first_nonzero))
    remainder = target - tl.sum(tl.where(index == found, before, 0.0))
    return found, remainder


@triton.jit
def _first_index(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return the index of the first value that is `wanted`, or 0 if none is."""
    SIZE: tl.constexpr = values.shape[0]
    return tl.min(tl.where(values == wanted, tl.arange(0, SIZE), SIZE)) % SIZE


@triton.jit(do_not_specialize=["randomise"])
def _pick_token(
    out: tl.tensor,
    sums: tl.tensor,
    state: tl.tensor,
    logits: tl.tensor,
    maxima: tl.tensor,
    settings: tl.tensor,
    randomise: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program picks a block of its row, and then a token in it. If the largest logit is not finite, there is none."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row = tl.program_id(1)
    every_block = tl.arange(0, PADDED_BLOCKS)
    settings += row * _SETTINGS_WIDTH
    temperature = tl.load(settings + _TEMPERATURE)
    take_turn(launch_pdl)
    block_maxima = _load_maxima(maxima, BLOCKS, PADDED_BLOCKS)
    max_logit = tl.max(block_maxima)

    # The last round left each block's whole weight under its first candidate. It left nothing for a greedy row.
    weighed_blocks = tl.where(temperature * randomise > 0, BLOCKS, 0)
    first_candidates = sums + (row * PADDED_BLOCKS + every_block) * _CANDIDATES
    block_weights = tl.load(first_candidates, mask=every_block < weighed_blocks, other=0.0)
    total_weight = tl.sum(block_weights)
    if total_weight > 0:
        block, remainder = _locate(block_weights, total_weight * tl.load(settings + _UNIFORM))
        block_logits = _load_block(logits, block, VOCAB, BLOCK)
        threshold = tl.load(state + _STATE_WIDTH * row + _THRESHOLD)
        offset = _locate(_weights(block_logits, max_logit, temperature, threshold), remainder)[0]
    else:
        block = _first_index(block_maxima, max_logit)
        offset = _first_index(_load_block(logits, block, VOCAB, BLOCK), max_logit)
    token = tl.minimum(block * BLOCK + offset, VOCAB - 1)
    tl.store(out + row, tl.where(tl.abs(max_logit) < float("inf"), token, _NO_TOKEN))
