"""Drawing a token from each row of logits on a GPU, with no sort.

A token's *odds* are its probability over the likeliest token's. Top-k and top-p each keep the odds from some cut
upwards, and floats from 0 to 1 are ordered like their 30 low bits, so a cut is found five bits at a time. In a
*round*, each program adds up what its block of a row has above 32 candidates. The next round starts by choosing
among them. Sums are always taken in the same order, so a seed repeats its draws.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.overlap import take_turn
from snugllm.spec.step import NO_TOKEN


class SampleSettings(NamedTuple):
    """Each is [rows, 1] float32."""

    temperature: Tensor
    top_k: Tensor  # 0 keeps all
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    uniform: Tensor  # the row's random number, in [0, 1)


_SETTINGS = tl.constexpr(len(SampleSettings._fields))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _UNIFORM = (
    tl.constexpr(SampleSettings._fields.index(name)) for name in ("temperature", "top_k", "top_p", "min_p", "uniform")
)
_BITS = tl.constexpr(5)
_CANDIDATES = tl.constexpr(2**_BITS.value)
_ROUNDS = tl.constexpr(30 // _BITS.value)  # for one cut
_LAST_ROUND = tl.constexpr(2 * _ROUNDS.value)  # after those of top-k and top-p, it weighs what is left
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_BLOCK = 2048


def draw_tokens(out: Tensor, logits: Tensor, settings: Tensor, launcher: Launcher, *, draw: bool, cut: bool) -> None:
    """Without `draw`, every row is greedy. Without `cut`, none has a top-k or a top-p."""
    rows, vocab = logits.shape
    block = power_of_two(vocab, most=_BLOCK)
    blocks = triton.cdiv(vocab, block)
    sizes = {"VOCAB": vocab, "BLOCK": block, "BLOCKS": power_of_two(blocks)}

    def launch(kernel: triton.JITFunction, programs: int, *args: Tensor | int) -> None:
        launcher(Launch(kernel, lambda _: (programs, rows), args, sizes, [{"num_warps": 4}]))

    peaks = logits.new_empty(rows, sizes["BLOCKS"])
    launch(_block_peaks, blocks, peaks, logits)
    # Each round reads the sums and the search's state that the one before it left, and writes the other pair.
    earlier, later = (
        (logits.new_empty(rows, sizes["BLOCKS"], _CANDIDATES.value), logits.new_empty(rows, 4)) for _ in range(2)
    )
    rounds = range(0 if cut else _LAST_ROUND.value, _LAST_ROUND.value + 1) if draw else range(0)
    for number in rounds:
        launch(_search_round, blocks, *later, *earlier, logits, peaks, settings, number, rounds.start)
        earlier, later = later, earlier
    launch(_pick_token, 1, out, *earlier, logits, peaks, settings, int(draw))


@triton.jit
def _load_block(logits: tl.tensor, block: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + tl.program_id(1).to(tl.int64) * VOCAB + token, token < VOCAB, -float("inf"))


@triton.jit
def _load_peaks(peaks: tl.tensor, USED: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tensor:
    block = tl.arange(0, BLOCKS)
    return tl.load(peaks + tl.program_id(1) * BLOCKS + block, block < USED, -float("inf"))


@triton.jit
def _odds(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor, least: tl.tensor) -> tl.tensor:
    """0 under `least`, and for NaN."""
    odds = tl.exp((logits - peak) / temperature)
    return tl.where(odds >= least, odds, 0.0)


@triton.jit
def _shift(number: int) -> tl.tensor:
    """Where the bits are that a round decides."""
    return (_ROUNDS - 1 - number % _ROUNDS) * _BITS


@triton.jit
def _block_peaks(
    peaks: tl.tensor,
    logits: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """NaN counts as infinity, since a maximum would pass over it."""
    take_turn(launch_pdl)
    block = tl.program_id(0)
    values = _load_block(logits, block, VOCAB, BLOCK)
    peak = tl.max(tl.where(values == values, values, float("inf")))
    tl.store(peaks + tl.program_id(1) * BLOCKS + block, peak)


@triton.jit(do_not_specialize=["number", "first_number"])
def _search_round(
    sums: tl.tensor,
    state: tl.tensor,
    earlier_sums: tl.tensor,
    earlier_state: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    number: int,
    first_number: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A row's state is the least odds that earlier cuts keep, this cut's bits so far, and the sum it must keep."""
    USED: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    block, row, candidate = tl.program_id(0), tl.program_id(1), tl.arange(0, _CANDIDATES)
    settings += row * _SETTINGS
    temperature, top_k, top_p = tl.load(settings + _TEMPERATURE), tl.load(settings + _TOP_K), tl.load(settings + _TOP_P)
    take_turn(launch_pdl)
    if temperature == 0:
        return

    least, bits, target = 0.0, 0, top_k
    if number > first_number:
        earlier_state += 4 * row
        least, target = tl.load(earlier_state), tl.load(earlier_state + 2)
        every = tl.arange(0, BLOCKS)[:, None]
        above = tl.sum(tl.load(earlier_sums + (row * BLOCKS + every) * _CANDIDATES + candidate, every < USED, 0.0), 0)
        if number == _ROUNDS + 1:
            target = top_p * tl.max(above)
        highest = tl.max(tl.where((above >= target) & (above > 0), candidate, 0))
        bits = tl.load(earlier_state + 1).to(tl.int32, bitcast=True) + (highest << _shift(number - 1))
    if number % _ROUNDS == 0:
        least, bits = tl.maximum(least, tl.cast(bits, tl.float32, bitcast=True)), 0
    if number == _LAST_ROUND:
        least = tl.maximum(least, tl.load(settings + _MIN_P))
    if block == 0:
        tl.store(state + 4 * row, least)
        tl.store(state + 4 * row + 1, tl.cast(bits, tl.float32, bitcast=True))
        tl.store(state + 4 * row + 2, target)

    found = tl.zeros((_CANDIDATES,), tl.float32)  # which leaves a cut that the row does not want at 0
    if tl.where(number < _ROUNDS, top_k > 0, (top_p < 1) | (number == _LAST_ROUND)):
        peak = tl.max(_load_peaks(peaks, USED, BLOCKS))
        odds = _odds(_load_block(logits, block, VOCAB, BLOCK), peak, temperature, least)
        reached = odds[None, :] >= (bits + (candidate << _shift(number))).to(tl.float32, bitcast=True)[:, None]
        found = tl.sum(reached.to(tl.float32) * tl.where(number < _ROUNDS, 1.0, odds)[None, :], axis=1)
    tl.store(sums + (row * BLOCKS + block) * _CANDIDATES + candidate, found)


@triton.jit
def _locate(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry whose weight covers `target`, and how far into it that is. Rounding never gives one of no weight."""
    index, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, axis=0) - weights
    first = tl.min(tl.where(weights > 0, index, weights.shape[0] - 1))
    found = tl.max(tl.where((weights > 0) & (before <= target), index, first))
    return found, target - tl.sum(tl.where(index == found, before, 0.0))


@triton.jit
def _first_of(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Gives the place of the first value that is `wanted`, or 0 if none is."""
    return tl.min(tl.where(values == wanted, tl.arange(0, values.shape[0]), values.shape[0])) % values.shape[0]


@triton.jit(do_not_specialize=["draw"])
def _pick_token(
    out: tl.tensor,
    sums: tl.tensor,
    state: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    draw: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """Picks a block, and then a token in it. A row whose peak is not finite has no token."""
    USED: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row, every = tl.program_id(1), tl.arange(0, BLOCKS)
    settings += row * _SETTINGS
    temperature = tl.load(settings + _TEMPERATURE)
    take_turn(launch_pdl)
    block_peaks = _load_peaks(peaks, USED, BLOCKS)
    peak = tl.max(block_peaks)
    weighed = tl.where(temperature * draw > 0, USED, 0)
    weights = tl.load(sums + (row * BLOCKS + every) * _CANDIDATES, every < weighed, 0.0)
    total = tl.sum(weights)
    if total > 0:
        block, rest = _locate(weights, total * tl.load(settings + _UNIFORM))
        odds = _odds(_load_block(logits, block, VOCAB, BLOCK), peak, temperature, tl.load(state + 4 * row))
        offset = _locate(odds, rest)[0]
    else:
        block = _first_of(block_peaks, peak)
        offset = _first_of(_load_block(logits, block, VOCAB, BLOCK), peak)
    token = tl.minimum(block * BLOCK + offset, VOCAB - 1)
    tl.store(out + row, tl.where(tl.abs(peak) < float("inf"), token, _NO_TOKEN))
