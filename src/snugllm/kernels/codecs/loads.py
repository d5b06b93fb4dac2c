"""Triton kernels load blocks of rows with this."""

import triton
import triton.language as tl


@triton.jit
def load_columns(rows: tl.tensor, first: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Load a block of each row that `rows` points to, with zeros past `WIDTH`."""
    column = first + tl.arange(0, BLOCK)[None, :]
    if WIDTH % BLOCK == 0:
        return tl.load(rows[:, None] + column)
    return tl.load(rows[:, None] + column, column < WIDTH, 0.0)


@triton.jit
def within(row: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a block's rows, with the last real one in place of any past it. That spares the loads their masks."""
    return row if ROWS % BLOCK == 0 else tl.minimum(row, ROWS - 1)
