"""`x @ matrix.T` for a matrix in any format: what dense layers and experts share."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout, Matrix, decode_tile, load_columns
from snugllm.kernels.fp8 import hardware_type, quantise_rows
from snugllm.kernels.launch import PIPELINES, Choices, Launcher, Tile, doublings, power_of_two, shrinking

_FEW_TOKENS = 2
_DECODED_ELEMENTS = 2**20


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """The definition, in float32.

    Most CPUs multiply 16-bit floats slowly, so the matrix is decoded a block at a time. With few tokens the
    time goes to reading the matrix, and widening a plain one would only add to it.
    """
    values, layout = matrix.values, matrix.layout
    if layout.kind == "plain" and (values.dtype == torch.float32 or len(x) <= _FEW_TOKENS):
        x = x.to(values.dtype)
        return ((values @ x.T).T if len(x) <= 8 else x @ values.T).float()  # whichever MKL does faster
    x = x.float()
    out = x.new_empty(len(x), layout.rows)
    rows = _decoded_rows(layout)
    for start in range(0, layout.rows, rows):
        torch.mm(x, matrix.decoded(start, start + rows).T, out=out[:, start : start + rows])
    return out


def product_scratch(tokens: int, matrix: Matrix) -> int:
    """What `product` holds at once, its result included."""
    layout = matrix.layout
    return 4 * tokens * (layout.columns + 2 * layout.rows) + matrix.decoding_scratch(_decoded_rows(layout))


def _decoded_rows(layout: Layout) -> int:
    return max(1, _DECODED_ELEMENTS // layout.columns)


class Operands(NamedTuple):
    """The arguments of `multiply`. Activations have scales where they go to fp8 matrix instructions."""

    x: Tensor
    x_scales: Tensor | None
    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None

    @classmethod
    def prepare(cls, x: Tensor, matrix: Matrix, launcher: Launcher) -> "Operands":
        values, x_scales = matrix.values, None
        if matrix.layout.kind == "fp8":
            native = hardware_type(launcher.gpu)
            if native and x.dtype != torch.float32:  # Who asks for float32 wants precision.
                x, x_scales = quantise_rows(x, matrix.layout.group, native, launcher)
            values = values.view(torch.uint8 if x_scales is None else x.dtype)
        return cls(x, x_scales, values, matrix.scales, matrix.zeros)

    def tiles(self, layout: Layout, tokens: float, widest: int) -> Iterator[Tile]:
        """For about `tokens` rows of `x` a matrix, where a tile wider than `widest` would leave the GPU idle.

        Few tokens are bound by reading weights, and need many small programs. Many are bound by arithmetic.
        """
        native = self.x_scales is not None
        if self.x.dtype == torch.float32:  # It has no matrix instructions, and a large tile would spill.
            m, n, k, warps, stages = 16, 64, 32, 4, 2
        elif tokens <= 8 and widest < 128:
            m, n, k, warps, stages = 16, widest, 256, min(4, widest // 8), 4
        elif layout.kind == "int4" and tokens <= 32:  # A row's piece should fill a cache line.
            m, n, k, warps, stages = (16, 128, 256, 4, 3) if layout.columns > 256 else (16, 128, 128, 2, 3)
        elif tokens <= 32:  # Memory is fastest for pieces of 256 bytes.
            m, n, k, warps = 16 if tokens <= 16 else 32, 128, 256 if native else 128, 4
            stages = 2 if m == 32 and layout.kind == "plain" else 3
        elif tokens <= 64:
            m, n, k, warps, stages = 64, min(128, max(32, widest)), 128 if native else 64, 4, 3
        elif layout.kind == "plain" or (native and layout.groups == 1):
            m, n, k, warps, stages = 128, 256, 128 if native else 64, 8, 4
        else:  # Programs that decode, or scale each group, wait on that: two must share a multiprocessor.
            m, n, k, warps, stages = (64, 128, 128, 4, 3) if native else (64, 256, 64, 4, 3)
            if native and layout.columns == 256:  # One step takes the whole row.
                m, n, k, warps = 128, 64, 256, 8
        k = self._depth(layout, k)
        best = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}
        return shrinking(best, BLOCK_N=32, BLOCK_K=32, BLOCK_M=16)

    def choices(self, layout: Layout) -> Choices:
        depths = sorted({self._depth(layout, k) for k in doublings(32, 256)})
        return {"BLOCK_M": doublings(16, 128), "BLOCK_N": doublings(32, 256), "BLOCK_K": depths, **PIPELINES}

    def _depth(self, layout: Layout, wanted: int) -> int:
        k = min(wanted, power_of_two(layout.columns, least=32))
        ragged = self.x_scales is not None and layout.columns % k
        return min(k, layout.group) if ragged else k  # Only whole tiles may hold several groups.


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PERIOD: tl.constexpr,
    held: tl.tuple = None,
) -> tl.tensor:
    """These rows of `x` times these rows of the matrix, in float32. All of them must exist.

    The large matrix instructions take at least 64 rows on the left and few on the right, so few tokens go there.
    Weights that are decoded first stay on the right: on the left, Triton 3.6 gives wrong sums for some tiles.
    Where the rows' scales repeat after a PERIOD, saying so halves the arithmetic that applies them.
    """
    SWAP: tl.constexpr = token.shape[0] < 64 and row.shape[0] >= 64 and (scales is None or x_scales is not None)
    inputs = x + token.to(tl.int64) * LAYOUT.columns
    total = tl.zeros((row.shape[0], token.shape[0]) if SWAP else (token.shape[0], row.shape[0]), tl.float32)
    if x_scales is None:
        for first in range(0, LAYOUT.columns, BLOCK_K):
            a = load_columns(inputs, first, LAYOUT.columns, BLOCK_K)
            total = _dot(a, decode_tile(values, scales, zeros, row, first, a.dtype, LAYOUT, BLOCK_K), total, SWAP)
    else:
        token_scales = x_scales + token.to(tl.int64) * LAYOUT.groups
        scaled_row = row if PERIOD is None else row.reshape(row.shape[0] // PERIOD, PERIOD).min(axis=0)
        row_scales = scales + scaled_row // LAYOUT.scale_rows
        token_scale, row_scale = tl.load(token_scales), tl.load(row_scales)
        rows = values + row.to(tl.int64) * LAYOUT.pitch
        PIECE: tl.constexpr = min(BLOCK_K, LAYOUT.group)
        for start in range(0, LAYOUT.columns, BLOCK_K):
            for piece in tl.static_range(0, BLOCK_K, PIECE):
                a = load_columns(inputs, start + piece, LAYOUT.columns, PIECE) if held is None else held[piece // PIECE]
                b = load_columns(rows, start + piece, LAYOUT.pitch, PIECE)
                if LAYOUT.groups == 1:
                    total = _dot(a, b, total, SWAP)
                else:  # Triton does not fetch the scales ahead, so this does.
                    group = tl.minimum((start + piece + PIECE) // LAYOUT.group, LAYOUT.groups - 1)
                    following = tl.load(token_scales + group), tl.load(row_scales + group * LAYOUT.scale_pitch)
                    total += _scaled(_dot(a, b, None, SWAP), token_scale, row_scale, SWAP)
                    token_scale, row_scale = following
        if LAYOUT.groups == 1:
            total = _scaled(total, token_scale, row_scale, SWAP)
        if values.dtype.element_ty == tl.float8e4b8:
            total *= 2  # Read as e4m3fnuz, a weight's byte has half of its value.
    return tl.trans(total) if SWAP else total


@triton.jit
def hold_rows(x: tl.tensor, token: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Quantised rows that one step covers, for several calls of `multiply` to share. They wait on the L2 cache."""
    PIECE: tl.constexpr = min(BLOCK_K, LAYOUT.group)
    pieces = tl.tuple([])
    for first in tl.static_range(0, BLOCK_K, PIECE):
        pieces += (load_columns(x + token.to(tl.int64) * LAYOUT.columns, first, LAYOUT.columns, PIECE),)
    return pieces


@triton.jit
def _dot(x: tl.tensor, weights: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.dot(weights if SWAP else x, tl.trans(x if SWAP else weights), total, input_precision="ieee")


@triton.jit
def _scaled(total: tl.tensor, by_token: tl.tensor, by_row: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = total.shape[0] if SWAP else total.shape[1]
    by_row = by_row[None, :].broadcast_to(ROWS // by_row.shape[0], by_row.shape[0]).reshape(ROWS)
    return total * (by_row[:, None] * by_token[None, :] if SWAP else by_token[:, None] * by_row[None, :])
