"""For many tokens, a quantised matrix is decoded once, into scratch memory, and cuBLAS multiplies that.

A GEMM that decodes as it goes does so again for every block of tokens.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import within
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.overlap import await_earlier
from snugllm.spec.sizes import MIB, ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.matmul.linear import Linear

_MOST_BYTES = 32 * MIB  # of decoded weights at a time
_ROW_UNIT = 256  # A run of rows is a multiple of this, which keeps cuBLAS's tiles whole and its pointers aligned.


def multiply_decoded(linear: "Linear", out: Tensor, launcher: Launcher) -> None:
    layout = linear.matrix.layout
    runs = ceil_div(layout.rows * layout.columns * linear.x.itemsize, _MOST_BYTES)
    most_rows = min(layout.rows, ceil_div(layout.rows, runs * _ROW_UNIT) * _ROW_UNIT)
    scratch = linear.x.new_empty(most_rows, layout.columns)
    for first in range(0, layout.rows, most_rows):
        rows = slice(first, min(first + most_rows, layout.rows))
        weights = scratch[: rows.stop - first]
        _launch_decoding(linear.matrix, first, weights, launcher)
        bias = None if linear.bias is None else linear.bias[rows]
        multiply_plain(linear.x, weights, bias, out[:, rows])


def multiply_plain(x: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is not None:
        torch.addmm(bias, x, weights.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)


def _launch_decoding(matrix: Matrix, first_row: int, out: Tensor, launcher: Launcher) -> None:
    rows, columns = out.shape
    launcher(
        Launch(
            _decode_rows,
            grid=lambda tile: (ceil_div(rows, tile["BLOCK_N"]), ceil_div(columns, tile["BLOCK_K"])),
            args={
                "out": out,
                "values": readable(matrix.values, launcher.gpu),
                "scales": matrix.scales,
                "extras": matrix.extras,
                "first_row": first_row,
            },
            constants={"LAYOUT": matrix.layout},
            tiles=[{"BLOCK_N": 32, "BLOCK_K": power_of_two(columns, least=32, most=256), "num_warps": 4}],
        )
    )


@triton.jit(do_not_specialize=["first_row"])
def _decode_rows(
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    first_row: int,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    own = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = within(first_row + own, LAYOUT.rows, BLOCK_N)
    first = tl.program_id(1) * BLOCK_K
    weights = LAYOUT.codec.decode_tile(values, scales, extras, row, first, out.dtype.element_ty, LAYOUT, BLOCK_K)
    await_earlier(launch_pdl)
    column = first + tl.arange(0, BLOCK_K)[None, :]
    inside = (first_row + own < LAYOUT.rows)[:, None] & (column < LAYOUT.columns)
    tl.store(out + own[:, None] * LAYOUT.columns + column, weights, inside)
