"""This is `x @ matrix.T` in torch, which defines the results of dense layers and experts."""

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout, Matrix

_MOST_UNWIDENED_TOKENS = 2
_MOST_TOKENS_ON_THE_RIGHT = 8  # MKL is faster with up to this many there.
_DECODED_ELEMENTS = 2**20


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """Return `x @ matrix.T` in float32.

    Most CPUs multiply 16-bit floats slowly, so the matrix is decoded a block at a time. With few tokens the
    time goes to reading the matrix, and widening a plain one would only add to it.
    """
    layout = matrix.layout
    if not layout.codec.needs_decoding and (matrix.values.dtype == torch.float32 or len(x) <= _MOST_UNWIDENED_TOKENS):
        return _plain_matmul(x.to(matrix.values.dtype), weights=matrix.values).float()
    x = x.float()
    out = x.new_empty(len(x), layout.rows)
    rows = _decoded_rows(layout)
    for start in range(0, layout.rows, rows):
        torch.mm(x, matrix.decoded(start, start + rows).T, out=out[:, start : start + rows])
    return out


def matmul_scratch(tokens: int, matrix: Matrix) -> int:
    """Return the bytes that `matmul` holds at once, its result included."""
    layout = matrix.layout
    return 4 * tokens * (layout.columns + 2 * layout.rows) + matrix.decoding_scratch(_decoded_rows(layout))


def _plain_matmul(x: Tensor, *, weights: Tensor) -> Tensor:
    if len(x) <= _MOST_TOKENS_ON_THE_RIGHT:
        return (weights @ x.T).T
    return x @ weights.T


def _decoded_rows(layout: Layout) -> int:
    return max(1, _DECODED_ELEMENTS // layout.columns)
