"""`matrix @ x` for one token, in any format, where all the time goes to reading the matrix.

A program asks for a few whole rows at once and holds them in registers. Activations are never quantised.
"""

import triton
import triton.language as tl

from snugllm.kernels.fp8 import widen
from snugllm.kernels.launch import SIZE_CLASSES, power_of_two
from snugllm.kernels.matrix import Matrix, entry_of, int4_levels, load_columns
from snugllm.kernels.overlap import await_earlier
from snugllm.spec.plan import Tile
from snugllm.spec.sizes import KIB, round_up

FEW_TOKENS = SIZE_CLASSES[0]
"""Up to this many, each token is multiplied on its own."""

_WARP_LOAD = 32 * 16  # bytes
_WARP_BYTES = 4 * KIB


def vector_tiles(matrix: Matrix, rows_per_output: int, *, dense: bool = False) -> list[Tile]:
    """A program computes BLOCK_N outputs, in pieces of BLOCK_K columns that pad a row by an eighth at most.

    A `dense` matrix is fetched before its input exists, so what counts is the work after that, and warps divide the
    columns. For experts it is the rate of reading, which is best with small programs whose warps divide the rows.
    """
    columns, row_bytes = matrix.layout.columns, matrix.layout.pitch * matrix.values.itemsize
    rows = max(4 if dense else 2, rows_per_output, power_of_two(_WARP_BYTES // row_bytes, most=64))
    warps = power_of_two(rows * row_bytes // _WARP_BYTES + 1, least=4, most=32) // 2
    abreast = warps if dense else max(1, warps // rows)
    piece = power_of_two(abreast * _WARP_LOAD * columns // row_bytes, most=power_of_two(columns, least=32))
    while piece > 256 and round_up(columns, piece) > columns * 9 / 8:
        piece //= 2
    return [{"BLOCK_N": rows // rows_per_output, "BLOCK_K": piece, "num_warps": warps}]


@triton.jit
def _of_piece(by_row: tl.tensor, piece: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The scales, or the zeros, of a piece's groups."""
    group = piece * BLOCK_K // LAYOUT.group + tl.arange(0, max(1, BLOCK_K // LAYOUT.group))
    return tl.load(by_row[:, None] + tl.minimum(group, LAYOUT.groups - 1)[None, :] * LAYOUT.scale_pitch)


@triton.jit
def _sum_groups(terms: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return tl.sum(terms.reshape(terms.shape[0], GROUPS, terms.shape[1] // GROUPS), axis=2)


@triton.jit
def multiply_vector(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,
) -> tl.tensor:
    """Each `row`, of the matrix in its `slot`, times the vector that `inputs` points to, in float32.

    `inputs` and `slot` have one entry, or one a row. With WAITS, the rows are on their way before the inputs exist.
    """
    PIECES: tl.constexpr = (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K
    STORED: tl.constexpr = BLOCK_K // 2 if LAYOUT.kind == "int4" else BLOCK_K
    GROUPED: tl.constexpr = LAYOUT.groups > 1 or LAYOUT.kind == "int4"
    GROUPS: tl.constexpr = max(1, BLOCK_K // LAYOUT.group)
    rows = values + (slot.to(tl.int64) * LAYOUT.rows + row) * LAYOUT.pitch
    if scales is not None:
        scales = entry_of(scales, slot, LAYOUT) + row // LAYOUT.scale_rows
    if zeros is not None:
        zeros = entry_of(zeros, slot, LAYOUT) + row // LAYOUT.scale_rows
    stored, factors, offsets, vectors = tl.tuple([]), tl.tuple([]), tl.tuple([]), tl.tuple([])
    for piece in tl.static_range(PIECES):
        stored += (load_columns(rows, piece * STORED, LAYOUT.pitch, STORED, ONCE=True),)
        if GROUPED or (scales is not None and piece == 0):
            factors += (_of_piece(scales, piece, LAYOUT, BLOCK_K),)
        if zeros is not None:
            offsets += (_of_piece(zeros, piece, LAYOUT, BLOCK_K),)
    await_earlier(WAITS)
    for piece in tl.static_range(PIECES):
        vectors += (load_columns(inputs, piece * BLOCK_K, LAYOUT.columns, BLOCK_K),)

    total = tl.zeros((row.shape[0], GROUPS if GROUPED else BLOCK_K), tl.float32)
    for piece in tl.static_range(PIECES):
        x = vectors[piece]
        if LAYOUT.kind == "int4":
            weights = int4_levels(stored[piece], x.dtype).reshape(row.shape[0], BLOCK_K).to(tl.float32)
        else:
            weights = widen(stored[piece], tl.float32)
        terms = weights * x.to(tl.float32)
        if GROUPED:
            terms = _sum_groups(terms, GROUPS)
            if zeros is not None:
                terms -= (offsets[piece].to(tl.float32) - 8) * _sum_groups(x.to(tl.float32), GROUPS)
            terms *= factors[piece].to(tl.float32)
        total += terms
    result = tl.sum(total, axis=1)
    return result if GROUPED or scales is None else result * tl.sum(factors[0], axis=1)
