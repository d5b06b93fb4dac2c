"""Dense layers and experts share this GEMV, `matrix @ x` for one token, whose time goes to reading the matrix.

A program asks for a few whole rows at once and holds them in registers. Activations are never quantised.
"""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.matrix import Matrix, entry_of
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import FEW_TOKENS, Choices, Tile, doublings, power_of_two
from snugllm.kernels.matmul.packed_gemv import CHUNK, packed_choices, packed_tiles
from snugllm.kernels.overlap import await_earlier
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import KIB, round_up

_WARP_LOAD = 32 * 16  # bytes
_WARP_BYTES = 4 * KIB
_MOST_BYTES = 64 * KIB  # of weights in one program's registers


def suits_gemv(tokens: int, matrix: Matrix) -> bool:
    """Tell whether each token is multiplied on its own, and not in a GEMM."""
    layout = matrix.layout
    is_packed = layout.codec.decode_word is not None and layout.group >= CHUNK.value
    return tokens <= FEW_TOKENS and (is_packed or layout.codec.decode_values is not None)


def gemv_args(matrix: Matrix, gpu: Gpu) -> dict[str, Tensor | None]:
    """Return the matrix's tensors, by the names of the kernels' parameters."""
    args = {"values": readable(matrix.values, gpu), "scales": matrix.scales}
    if matrix.extras is not None:
        args["extras"] = matrix.extras
    return args


def gemv_tiles(matrix: Matrix, *, rows_per_output: int = 1, matrices: int = 1, dense: bool = False) -> list[Tile]:
    """Return the tile with which a program computes BLOCK_N outputs, in pieces of BLOCK_K columns.

    An output takes `rows_per_output` rows of each of some `matrices`.

    A `dense` matrix is fetched before its input exists, so what counts is the work after that, and warps divide the
    columns. For experts it is the rate of reading, which is best where warps divide the rows.
    """
    if matrix.layout.codec.decode_word:
        return packed_tiles(matrix.layout, matrices=matrices, rows_per_output=rows_per_output)
    rows_per_output *= matrices
    columns = matrix.layout.columns
    item_size = matrix.values.itemsize
    row_bytes = columns * item_size
    least_rows = 4 if dense or item_size > 1 else 2
    rows = power_of_two(_WARP_BYTES // row_bytes, least=least_rows, most=64)
    rows = min(rows, power_of_two(_MOST_BYTES // 2 // row_bytes + 1))
    rows = max(rows, rows_per_output)
    if dense:
        warps = _warps(program_bytes=rows * row_bytes, item_size=item_size)
        piece = warps * _WARP_LOAD // item_size
    else:
        warps = _expert_warps(rows=rows, program_bytes=rows * row_bytes, item_size=item_size)
        piece = max(1, warps // rows) * 256
    piece = min(piece, power_of_two(columns))
    while piece > 256 and round_up(columns, piece) > columns * 9 / 8:  # Pieces pad a row by an eighth at most.
        piece //= 2
    return [{"BLOCK_N": rows // rows_per_output, "BLOCK_K": piece, "num_warps": warps}]


def _warps(*, program_bytes: int, item_size: int) -> int:
    loads = program_bytes // _WARP_BYTES
    if item_size == 1:  # Weights of one byte do better with fewer warps.
        loads = loads // 2 + 1
    return power_of_two(loads, least=2, most=16)


def _expert_warps(*, rows: int, program_bytes: int, item_size: int) -> int:
    warps = _warps(program_bytes=program_bytes, item_size=item_size)
    if rows >= 8:  # Each warp gets rows of its own.
        return max(warps, power_of_two(program_bytes // KIB, most=8))
    if item_size == 1 and program_bytes <= 4 * _WARP_BYTES:
        return 1
    return warps


def gemv_choices(matrix: Matrix) -> Choices:
    if matrix.layout.codec.decode_word:
        return packed_choices(matrix.layout)
    whole_row = power_of_two(matrix.layout.columns)
    pieces = doublings(min(256, whole_row), whole_row)
    return {"BLOCK_N": doublings(1, 64), "BLOCK_K": pieces, "num_warps": doublings(1, 16)}


@triton.jit
def gemv_rows(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,
) -> tl.tensor:
    """Return each `row`, of the matrix in its `slot`, times the vector that `inputs` points to, in float32.

    `inputs` and `slot` have one entry, or one a row. With WAITS, the rows are on their way before the inputs exist.
    """
    PIECES: tl.constexpr = (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K
    GROUPED: tl.constexpr = LAYOUT.groups > 1
    GROUPS: tl.constexpr = max(1, BLOCK_K // LAYOUT.group)  # in a piece
    rows = values + (slot.to(tl.int64) * LAYOUT.rows + row) * LAYOUT.pitch
    if scales is not None:
        scales = entry_of(scales, slot, LAYOUT.scales_size) + row // LAYOUT.scale_rows
    weights = tl.tuple([])
    factors = tl.tuple([])
    for piece in tl.static_range(PIECES):
        weights += (load_columns(rows, piece * BLOCK_K, LAYOUT.columns, BLOCK_K, ONCE=True),)
        if GROUPED:
            group = tl.minimum(piece * BLOCK_K // LAYOUT.group + tl.arange(0, GROUPS), LAYOUT.groups - 1)
            factors += (tl.load(scales[:, None] + group[None, :] * LAYOUT.scale_pitch),)
    row_scale = 1.0 if GROUPED or scales is None else tl.load(scales)

    await_earlier(WAITS)
    vectors = tl.tuple([])
    for piece in tl.static_range(PIECES):
        vectors += (load_columns(inputs, piece * BLOCK_K, LAYOUT.columns, BLOCK_K),)

    total = tl.zeros((row.shape[0], GROUPS if GROUPED else BLOCK_K), tl.float32)
    for piece in tl.static_range(PIECES):
        terms = LAYOUT.codec.decode_values(weights[piece]) * vectors[piece].to(tl.float32)
        if GROUPED:
            terms = tl.sum(terms.reshape(row.shape[0], GROUPS, BLOCK_K // GROUPS), axis=2) * factors[piece]
        total += terms
    return tl.sum(total, axis=1) * row_scale
