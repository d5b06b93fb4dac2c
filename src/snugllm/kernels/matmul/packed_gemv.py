"""This is the GEMV for 4-bit weights, whose time would go to decoding if that took more than three instructions.

A thread takes one *chunk* of 32 columns, in several rows. So it prepares its inputs once for all of those rows, and
applies a scale and a zero point once for 32 weights.
"""

import triton
import triton.language as tl

from snugllm.kernels.codecs.loads import within
from snugllm.kernels.codecs.matrix import Layout, entry_of
from snugllm.kernels.launch import Choices, Tile, doublings, power_of_two
from snugllm.kernels.overlap import await_earlier
from snugllm.spec.sizes import round_up

CHUNK = tl.constexpr(32)  # columns, which are one load of 16 bytes
_WARP = 32
_MOST_HELD = 24  # chunks in one thread's registers
_MOST_WARPS = 16


def packed_tiles(layout: Layout, *, matrices: int, rows_per_output: int) -> list[Tile]:
    """Return the tile with which a program computes BLOCK_N outputs, in pieces of BLOCK_K columns of each matrix."""
    rows = 8
    chunks = power_of_two(layout.columns // CHUNK.value, most=_WARP * _MOST_WARPS // matrices)
    while chunks * matrices > _WARP and round_up(layout.columns, chunks * CHUNK.value) > layout.columns * 9 / 8:
        chunks //= 2  # Pieces pad a row by an eighth at most.
    pieces = round_up(layout.columns, chunks * CHUNK.value) // (chunks * CHUNK.value)
    while rows > rows_per_output and rows * pieces > _MOST_HELD:
        rows //= 2
    warps = max(1, chunks * matrices // _WARP)
    return [{"BLOCK_N": rows // rows_per_output, "BLOCK_K": chunks * CHUNK.value, "num_warps": warps}]


def packed_choices(layout: Layout) -> Choices:
    whole_row = power_of_two(layout.columns, least=CHUNK.value)
    pieces = doublings(min(256, whole_row), whole_row)
    return {"BLOCK_N": doublings(1, 32), "BLOCK_K": pieces, "num_warps": doublings(1, _MOST_WARPS)}


@triton.jit
def lane_matrices(MATRICES: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Return which matrix each lane of `packed_rows` reads."""
    return tl.arange(0, MATRICES * BLOCK_K // CHUNK) // (BLOCK_K // CHUNK)


@triton.jit
def packed_rows(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    slot: tl.tensor,
    first_rows: tl.tuple,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,
) -> tl.tuple:
    """Multiply the BLOCK_N rows from each of `first_rows`, and return each lane's sums as float32 of [lanes, BLOCK_N].

    A lane takes one chunk of each piece of BLOCK_K columns. Its matrix is in its `slot`, and its entry of `inputs`
    points to its vector. With WAITS, the rows are on their way before the inputs exist.
    """
    PIECES: tl.constexpr = (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K
    chunk = tl.arange(0, slot.shape[0]) % (BLOCK_K // CHUNK)
    RUNS: tl.constexpr = len(first_rows)
    words = tl.tuple([])
    row_scales = tl.tuple([])
    zeros = tl.tuple([])
    for part in tl.static_range(PIECES * RUNS):
        column = part // RUNS * BLOCK_K + chunk * CHUNK
        first_row = first_rows[part % RUNS]
        words += _load_words(values, slot, first_row, column, LAYOUT, BLOCK_N, BLOCK_K)
        row_scales += (_load_by_group(scales, slot, first_row, column, LAYOUT, BLOCK_N),)
        if extras is not None:
            zeros += (_load_by_group(extras, slot, first_row, column, LAYOUT, BLOCK_N),)

    await_earlier(WAITS)
    totals = tl.tuple([])
    for run in tl.static_range(RUNS):
        total = tl.zeros((slot.shape[0], BLOCK_N), tl.float32)
        for part in tl.static_range(run, PIECES * RUNS, RUNS):
            x = _load_inputs(inputs, part // RUNS * BLOCK_K + chunk * CHUNK, LAYOUT, BLOCK_K)
            products = tl.tuple([])
            for row in tl.static_range(BLOCK_N):
                products += (_multiply_chunks(words[part * BLOCK_N + row], x, LAYOUT),)
            zero = LAYOUT.codec.usual_zero if extras is None else zeros[part]
            offset = zero * (_sum(x) * LAYOUT.codec.word_unit)[:, None]
            total += (_stack(products) - offset) * row_scales[part].to(tl.float32)
        totals += (total * (1 / LAYOUT.codec.word_unit),)
    return totals


@triton.jit
def _real(row: tl.tensor, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A run may start at the middle row, so none is ragged only if both halves of the matrix are whole blocks."""
    return within(row, LAYOUT.rows, 2 * BLOCK_N)


@triton.jit
def _load_words(
    values: tl.tensor,
    slot: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """Each row is a tensor of its own, which keeps all of a lane's in one thread, whatever layout Triton prefers."""
    ROW_WORDS: tl.constexpr = LAYOUT.pitch // 4
    word = (column // 8)[:, None] + tl.arange(0, 4)[None, :]
    sources = entry_of(values.to(tl.pointer_type(tl.int32)), slot, LAYOUT.rows * ROW_WORDS)[:, None] + word
    is_inside = True if LAYOUT.columns % BLOCK_K == 0 else word < ROW_WORDS
    words = tl.tuple([])
    for index in tl.static_range(BLOCK_N):
        row = _real(first_row + index, LAYOUT, BLOCK_N).to(tl.int64)
        words += (tl.load(sources + row * ROW_WORDS, is_inside, 0, eviction_policy="evict_first"),)
    return words


@triton.jit
def _load_by_group(
    stack: tl.tensor,
    slot: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Load the scale, or the zero point, of each lane's chunk in each row."""
    row = _real(first_row + tl.arange(0, BLOCK_N), LAYOUT, BLOCK_N)
    group = tl.minimum(column // LAYOUT.group, LAYOUT.groups - 1)
    sources = entry_of(stack, slot, LAYOUT.scales_size) + group * LAYOUT.scale_pitch
    return tl.load(sources[:, None] + (row // LAYOUT.scale_rows)[None, :])


@triton.jit
def _load_inputs(inputs: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Return the 32 inputs of each lane's chunk in float32."""
    x = tl.tuple([])
    for first in tl.static_range(0, CHUNK, 8):
        each = (column + first)[:, None] + tl.arange(0, 8)[None, :]
        is_inside = True if LAYOUT.columns % BLOCK_K == 0 else each < LAYOUT.columns
        x += _unstack(tl.load(inputs[:, None] + each, is_inside, 0.0).to(tl.float32))
    return x


@triton.jit
def _sum(terms: tl.tuple) -> tl.tensor:
    total = terms[0]
    for index in tl.static_range(1, len(terms)):
        total += terms[index]
    return total


@triton.jit
def _multiply_chunks(words: tl.tensor, x: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return the sum of each chunk's codes times their inputs, in the codec's unit."""
    each_word = _unstack(words)
    product = tl.zeros(x[0].shape, tl.float32)
    for index in tl.static_range(CHUNK):
        code, factor = LAYOUT.codec.decode_word(each_word[index // 8], x[index], index % 8)
        product += code * factor
    return product


@triton.jit
def _unstack(stacked: tl.tensor) -> tl.tuple:
    """Return the columns of [lanes, count] as tensors of their own."""
    COUNT: tl.constexpr = stacked.shape[1]
    if COUNT == 1:
        columns = (stacked.reshape(stacked.shape[0]),)
    else:
        low, high = stacked.reshape(stacked.shape[0], 2, COUNT // 2).permute(0, 2, 1).split()
        columns = _unstack(low) + _unstack(high)
    return columns


@triton.jit
def _stack(columns: tl.tuple) -> tl.tensor:
    """This undoes `_unstack`."""
    COUNT: tl.constexpr = len(columns)
    if COUNT == 1:
        stacked = columns[0][:, None]
    else:
        halves = tl.join(_stack(columns[: COUNT // 2]), _stack(columns[COUNT // 2 :]))
        stacked = halves.permute(0, 2, 1).reshape(halves.shape[0], COUNT)
    return stacked
