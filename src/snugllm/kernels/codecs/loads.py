"""Triton kernels load blocks of rows with this."""

import triton
import triton.language as tl


@triton.jit
def load_columns(
    rows: tl.tensor, first: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, used: tl.tensor = None
) -> tl.tensor:
    """Load a block of each row that `rows` points to, with zeros past `WIDTH` and in any rows that are not `used`."""
    column = first + tl.arange(0, BLOCK)[None, :]
    if used is not None:
        inside = used[:, None] if WIDTH % BLOCK == 0 else used[:, None] & (column < WIDTH)
        return tl.load(rows[:, None] + column, inside, 0.0)
    if WIDTH % BLOCK == 0:
        return tl.load(rows[:, None] + column)
    return tl.load(rows[:, None] + column, column < WIDTH, 0.0)


@triton.jit
def within(row: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a block's rows, with the last real one in place of any past it. That spares the loads their masks."""
    return row if ROWS % BLOCK == 0 else tl.minimum(row, ROWS - 1)


@triton.jit
def within_by_eights(row: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Do as `within` does, to rows in aligned runs of 8. They stay so, and Triton can then fetch their scales ahead."""
    if ROWS % BLOCK == 0 or ROWS % 8 != 0:
        real = within(row, ROWS, BLOCK)
    else:
        real = tl.max_contiguous(tl.multiple_of(tl.minimum(row, ROWS - 8 + row % 8), 8), 8)
    return real
