"""Dense layers and experts share this GEMV, `matrix @ x` for one token. Activations are never quantised.

A program asks for a few whole rows at once and holds them in registers. Each *lane*, which is usually a thread, takes
one *chunk* of neighbouring columns from every piece of several rows. So it prepares its inputs once for all of those
rows, and applies a scale and an offset once for each group in a chunk. The lanes may form several *teams*,
each with rows of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import within
from snugllm.kernels.codecs.matrix import Matrix, entry_of
from snugllm.kernels.codecs.planes import nibble_words
from snugllm.kernels.fp8 import readable
from snugllm.kernels.overlap import await_earlier
from snugllm.kernels.target import compiles_to_ptx, thread_count
from snugllm.kernels.tuples import columns_of, side_by_side
from snugllm.spec.machine import Gpu

_TURN = tl.constexpr(8)  # lanes, whose chunks of 16 bytes fill a cache line
_WARPS_FOR_SEVERAL = 8  # that a program has at least, if it reads several matrices
_NARROWEST_GROUP = 16  # which is half of the widest chunk


def has_gemv(matrix: Matrix) -> bool:
    layout = matrix.layout
    codec = layout.codec
    return (codec.decode_values or codec.decode_word) is not None and layout.group >= _NARROWEST_GROUP


def gemv_args(matrix: Matrix, gpu: Gpu) -> dict[str, Tensor | None]:
    """Return the matrix's tensors, by the names of the kernels' parameters."""
    args = {"values": readable(matrix.values, gpu), "scales": matrix.scales}
    if matrix.extras is not None:
        args["extras"] = matrix.extras
    return args


@triton.jit
def lane_matrices(
    LAYOUT: tl.constexpr, MATRICES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return which matrix each lane reads. A team's members go by matrix, and then by chunk."""
    CHUNKS: tl.constexpr = BLOCK_K // LAYOUT.codec.chunk
    TEAMS: tl.constexpr = max(1, min(BLOCK_N, thread_count() // (MATRICES * CHUNKS)))
    _, member = _teams_and_members(TEAMS, MATRICES * CHUNKS)
    return tl.zeros_like(member) if MATRICES == 1 else member // CHUNKS


@triton.jit
def _teams_and_members(TEAMS: tl.constexpr, MEMBERS: tl.constexpr) -> tl.tuple:
    """Return each lane's team, and its place in that.

    Teams take turns of a few lanes. The lanes of a warp then share inputs and cache lines of scales.
    """
    TURN: tl.constexpr = min(_TURN, MEMBERS)
    lane = tl.arange(0, TEAMS * MEMBERS)
    return lane // TURN % TEAMS, lane if TEAMS == 1 else lane // (TURN * TEAMS) * TURN + lane % TURN


@triton.jit
def gemv_rows(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    slot: tl.tensor,
    first_rows: tl.tuple,
    LAYOUT: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,
) -> tl.tuple:
    """Multiply the BLOCK_N rows from each of `first_rows`, and return for each run the float32 that `sum_lanes` takes.

    A lane's matrix is in its `slot`, and its entry of `inputs` points to its vector. With WAITS, the rows are on their
    way before the inputs exist.
    """
    fetched = fetch_rows(values, scales, extras, slot, first_rows, LAYOUT, MATRICES, BLOCK_N, BLOCK_K)
    await_earlier(WAITS)
    return multiply_rows(inputs, fetched, len(first_rows), LAYOUT, BLOCK_K)


@triton.jit
def fetch_rows(
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    slot: tl.tensor,
    first_rows: tl.tuple,
    LAYOUT: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """This is the first half of `gemv_rows`. It returns each lane's first column, chunks, scales and extras."""
    LANES: tl.constexpr = slot.shape[0]
    CHUNKS: tl.constexpr = BLOCK_K // LAYOUT.codec.chunk
    ROWS: tl.constexpr = BLOCK_N * MATRICES * CHUNKS // LANES  # of a lane, in each run
    PIECES: tl.constexpr = (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K
    RUNS: tl.constexpr = len(first_rows)
    GROUPS: tl.constexpr = max(1, LAYOUT.codec.chunk // LAYOUT.group)  # in a chunk
    HAS_EXTRAS: tl.constexpr = extras is not None and LAYOUT.codec.load_words is None  # by group, not a codebook
    team, member = _teams_and_members(BLOCK_N // ROWS, MATRICES * CHUNKS)
    first_column = member % CHUNKS * LAYOUT.codec.chunk
    team_row = 0 if ROWS == BLOCK_N else team * ROWS

    chunks = tl.tuple([])
    row_scales = tl.tuple([])
    row_extras = tl.tuple([])
    for part in tl.static_range(PIECES * RUNS):
        column = part // RUNS * BLOCK_K + first_column
        first_row = first_rows[part % RUNS] + team_row
        chunks += _load_chunks(values, extras, slot, first_row, column, LAYOUT, ROWS, BLOCK_N, BLOCK_K)
        if scales is not None:
            own_scales = entry_of(scales, slot, LAYOUT.scales_size)
            for group in tl.static_range(GROUPS):
                start = column + group * LAYOUT.group
                row_scales += (_load_by_group(own_scales, first_row, start, LAYOUT, LAYOUT.group, ROWS, BLOCK_N),)
        if HAS_EXTRAS:
            own_extras = entry_of(extras, slot, LAYOUT.extras_size)
            row_extras += (_load_by_group(own_extras, first_row, column, LAYOUT, LAYOUT.extras_group, ROWS, BLOCK_N),)
    return first_column, chunks, row_scales, row_extras


@triton.jit
def multiply_rows(
    inputs: tl.tensor, fetched: tl.tuple, RUNS: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """This is the second half of `gemv_rows`."""
    first_column, chunks, row_scales, row_extras = fetched
    LANES: tl.constexpr = first_column.shape[0]
    PIECES: tl.constexpr = (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K
    ROWS: tl.constexpr = len(chunks) // (PIECES * RUNS)
    GROUPS: tl.constexpr = max(1, LAYOUT.codec.chunk // LAYOUT.group)
    HAS_EXTRAS: tl.constexpr = len(row_extras) > 0
    totals = tl.tuple([])
    for run in tl.static_range(RUNS):
        total = tl.zeros((LANES, ROWS), tl.float32)
        for part in tl.static_range(run, PIECES * RUNS, RUNS):
            x = _load_inputs(inputs, part // RUNS * BLOCK_K + first_column, LAYOUT, BLOCK_K)
            own = chunks[part * ROWS : (part + 1) * ROWS]
            if LAYOUT.codec.decode_word is None:
                sums = (_multiply_values(own, x, LAYOUT),)
            else:
                sums = _multiply_words(own, x, LAYOUT, GROUPS)
            if len(row_scales) == 0:
                total += sums[0]
            else:
                group_scales = row_scales[part * GROUPS : (part + 1) * GROUPS]
                total = _add_scaled(total, sums, x, group_scales, row_extras[part] if HAS_EXTRAS else None, LAYOUT)
        totals += (total * (1 / LAYOUT.codec.word_unit),)
    return totals


@triton.jit
def sum_lanes(sums: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Add up each team's sums of [lanes, rows of a lane], which gives the BLOCK_N results."""
    TEAMS: tl.constexpr = BLOCK_N // sums.shape[1]
    MEMBERS: tl.constexpr = sums.shape[0] // TEAMS
    if TEAMS == 1:
        totals = tl.sum(sums, axis=0)
    else:
        TURN: tl.constexpr = min(_TURN, MEMBERS)
        by_turn = tl.sum(sums.reshape(MEMBERS // TURN, TEAMS, TURN, sums.shape[1]), axis=2)
        totals = tl.sum(by_turn, axis=0).reshape(BLOCK_N)
    return totals


@triton.jit
def _real(row: tl.tensor, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A run may start at the middle row, so none is ragged only if both halves of the matrix are whole blocks."""
    return within(row, LAYOUT.rows, 2 * BLOCK_N)


@triton.jit
def _load_chunks(
    values: tl.tensor,
    extras: tl.tensor,
    slot: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """Each row is a tensor of its own, which keeps all of a lane's in one thread, whatever layout Triton prefers."""
    IS_RAGGED: tl.constexpr = LAYOUT.columns % BLOCK_K != 0
    chunks = tl.tuple([])
    for index in tl.static_range(ROWS):
        row = _real(first_row + index, LAYOUT, BLOCK_N).to(tl.int64)
        source = entry_of(values, slot, LAYOUT.rows * LAYOUT.pitch) + row * LAYOUT.pitch
        if LAYOUT.codec.decode_word is None:
            chunks += (_load_runs(source, column, LAYOUT.codec.chunk, LAYOUT.pitch, IS_RAGGED),)
        elif LAYOUT.codec.load_words is not None:  # Past the last chunk, the inputs are zeros.
            own_extras = None if extras is None else entry_of(extras, slot, LAYOUT.extras_size)
            start = tl.minimum(column // 32, LAYOUT.columns // 32 - 1) * 32 if IS_RAGGED else column
            first, second = LAYOUT.codec.load_words(source, own_extras, start, LAYOUT)
            chunks += (tl.tuple([first, second]),)
        else:
            chunks += (_load_planes(source.to(tl.pointer_type(tl.int32)), column // 32, LAYOUT, IS_RAGGED),)
    return chunks


@triton.jit
def _load_planes(rows: tl.tensor, chunk: tl.tensor, LAYOUT: tl.constexpr, IS_RAGGED: tl.constexpr) -> tl.tuple:
    """A chunk has as many words in a plane as a code has bits there."""
    LOW: tl.constexpr = LAYOUT.codec.low_bits
    HIGH: tl.constexpr = LAYOUT.codec.high_bits
    LOW_WORDS: tl.constexpr = LAYOUT.pitch // 4 * LOW // (LOW + HIGH)
    planes = tl.tuple([_load_runs(rows, chunk * LOW, LOW, LOW_WORDS, IS_RAGGED)])
    if HIGH > 0:
        planes += (_load_runs(rows + LOW_WORDS, chunk * HIGH, HIGH, LAYOUT.pitch // 4 - LOW_WORDS, IS_RAGGED),)
    return planes


@triton.jit
def _load_runs(
    rows: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, IS_RAGGED: tl.constexpr
) -> tl.tensor:
    """Load COUNT elements of each lane's row, with zeros past its WIDTH."""
    element = first[:, None] + tl.arange(0, COUNT)[None, :]
    is_inside = element < WIDTH if IS_RAGGED else True
    return tl.load(rows[:, None] + element, is_inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _load_by_group(
    sources: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Load the scale, or the extra, of each lane's column in each of its rows, or once if they share it."""
    SCALE_ROWS: tl.constexpr = tl.constexpr(LAYOUT.scale_rows)
    SHARED: tl.constexpr = SCALE_ROWS % ROWS == 0 and tl.constexpr(LAYOUT.rows) % (2 * ROWS) == 0
    row = (first_row + tl.zeros_like(column))[:, None] + tl.arange(0, 1 if SHARED else ROWS)[None, :]
    if LAYOUT.columns > GROUP:
        sources += tl.minimum(column // GROUP, (LAYOUT.columns - 1) // GROUP) * LAYOUT.scale_pitch
    return tl.load(sources[:, None] + _real(row, LAYOUT, BLOCK_N) // LAYOUT.scale_rows)


@triton.jit
def _load_inputs(inputs: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Return the inputs of each lane's chunk, as tensors of 8 columns."""
    x = tl.tuple([])
    CHUNK: tl.constexpr = LAYOUT.codec.chunk
    for first in tl.static_range(0, CHUNK, 8):
        each = (column + first)[:, None] + tl.arange(0, 8)[None, :]
        is_inside = True if LAYOUT.columns % BLOCK_K == 0 else each < LAYOUT.columns
        x += (tl.load(inputs[:, None] + each, is_inside, 0.0),)
    return x


@triton.jit
def _multiply_values(chunks: tl.tuple, x: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return the sum of each chunk's values times their inputs, as [lanes, rows]."""
    inputs = x[0].to(tl.float32)
    products = tl.tuple([])
    for row in tl.static_range(len(chunks)):
        products += (tl.sum(LAYOUT.codec.decode_values(chunks[row]) * inputs, axis=1, keep_dims=True),)
    return side_by_side(products)


@triton.jit
def _multiply_words(chunks: tl.tuple, x: tl.tuple, LAYOUT: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """Return the same for the codes of each group in a chunk, in the codec's unit."""
    IN_PAIRS: tl.constexpr = LAYOUT.codec.multiply_word is not None and x[0].dtype == tl.bfloat16 and compiles_to_ptx()
    inputs = side_by_side(x).to(tl.bfloat16 if IN_PAIRS else tl.float32)
    LANES: tl.constexpr = inputs.shape[0]
    by_place = columns_of(inputs.reshape(LANES, len(x), 8))
    products = tl.tuple([])
    for row in tl.static_range(len(chunks)):
        planes = tl.tuple([nibble_words(chunks[row][0])])
        if len(chunks[row]) > 1:
            planes += (nibble_words(chunks[row][1]),)
        if IN_PAIRS:
            product = LAYOUT.codec.multiply_word(planes[0], by_place)
        else:
            product = tl.zeros(planes[0].shape, tl.float32)
            for place in tl.static_range(8):
                code, factor = LAYOUT.codec.decode_word(planes, by_place[place], place, LAYOUT)
                product += code * factor
        products += (tl.sum(product.reshape(LANES, GROUPS, len(x) // GROUPS), axis=2),)
    return columns_of(side_by_side(products).reshape(LANES, len(chunks), GROUPS))


@triton.jit
def _add_scaled(
    total: tl.tensor, sums: tl.tuple, x: tl.tuple, scales: tl.tuple, extras: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Add each group's sums of codes times inputs, with its scales and its offsets."""
    PARTS: tl.constexpr = len(x) // len(sums)  # of the inputs, in a group
    for group in tl.static_range(len(sums)):
        scale, offset = LAYOUT.codec.decode_factors(scales[group], extras, LAYOUT)
        total += sums[group] * scale
        if LAYOUT.codec.has_offsets:
            inputs = side_by_side(x[group * PARTS : (group + 1) * PARTS]).to(tl.float32)
            total += offset * (tl.sum(inputs, axis=1, keep_dims=True) * LAYOUT.codec.word_unit)
    return total
