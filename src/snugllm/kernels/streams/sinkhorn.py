"""Sinkhorn's iteration divides a matrix's columns and rows by their sums in turn, until all of those are near 1.

It starts from the softmax of each row, and ends with the columns. `eps` is added to that softmax, and to each sum.
"""

import triton
import triton.language as tl
from torch import Tensor


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    """Return the matrices of [tokens, size, size]."""
    matrices = logits.softmax(2).add_(eps)
    for axis in [1, *[2, 1] * (iterations - 1)]:
        matrices.div_(matrices.sum(axis, keepdim=True).add_(eps))
    return matrices


@triton.jit
def _rescaled(
    cells: tl.tuple, own: tl.tuple, across: tl.tuple, eps: float, OWN_STRIDE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Return the next factors of the rows or of the columns, given their last ones and those of the other side."""
    factors: tl.tuple = ()
    for line in tl.static_range(len(own)):
        total = 0.0
        for other in tl.static_range(len(own)):
            total += cells[line * OWN_STRIDE + other * STRIDE] * across[other]
        factors += (own[line] / (own[line] * total + eps),)
    return factors


@triton.jit
def balanced(logits: tl.tensor, eps: float, SIZE: tl.constexpr, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Return what `sinkhorn` does, of the corner of one block.

    A block waits for this, and no step can start before the last has ended. So each thread holds the whole matrix, and
    works only on a factor for each row and column.
    """
    row = tl.arange(0, logits.shape[0])[:, None]
    column = tl.arange(0, logits.shape[1])[None, :]
    logits = tl.where((row < SIZE) & (column < SIZE), logits, -1e30)
    matrix = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    matrix = matrix / tl.sum(matrix, axis=1, keep_dims=True) + eps

    cells: tl.tuple = ()
    ones: tl.tuple = ()
    for line in tl.static_range(SIZE):
        ones += (tl.full((), 1.0, tl.float32),)
        for other in tl.static_range(SIZE):
            cells += (tl.sum(tl.sum(tl.where((row == line) & (column == other), matrix, 0.0), axis=1), axis=0),)
    by_row = ones
    by_column = _rescaled(cells, ones, by_row, eps, 1, SIZE)
    for _ in range(ITERATIONS - 1):
        by_row = _rescaled(cells, by_row, by_column, eps, SIZE, 1)
        by_column = _rescaled(cells, by_column, by_row, eps, 1, SIZE)
    for line in tl.static_range(SIZE):
        matrix *= tl.where(row == line, by_row[line], 1.0) * tl.where(column == line, by_column[line], 1.0)
    return matrix
