"""Triton kernels load blocks of rows with this."""

import triton
import triton.language as tl


@triton.jit
def load_columns(
    rows: tl.tensor, first: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ONCE: tl.constexpr = False
) -> tl.tensor:
    """Load a block of each row that `rows` points to, with zeros past `WIDTH`. Caches drop what is read ONCE first."""
    EVICTION: tl.constexpr = "evict_first" if ONCE else ""
    column = first + tl.arange(0, BLOCK)[None, :]
    if WIDTH % BLOCK == 0:
        return tl.load(rows[:, None] + column, eviction_policy=EVICTION)
    return tl.load(rows[:, None] + column, column < WIDTH, 0.0, eviction_policy=EVICTION)
