"""A kernel that keeps a tile as a tuple of parts decides itself which thread holds what. These convert the two."""

import triton
import triton.language as tl


@triton.jit
def side_by_side(parts: tl.tuple) -> tl.tensor:
    """Join tensors of [lanes, width] along their second axis."""
    COUNT: tl.constexpr = len(parts)
    if COUNT == 1:
        joined = parts[0]
    else:
        halves = tl.join(side_by_side(parts[: COUNT // 2]), side_by_side(parts[COUNT // 2 :]))
        joined = halves.permute(0, 2, 1).reshape(halves.shape[0], 2 * halves.shape[1])
    return joined


@triton.jit
def columns_of(tile: tl.tensor) -> tl.tuple:
    """Split [lanes, width, count] into `count` tensors of [lanes, width]."""
    LANES: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    COUNT: tl.constexpr = tile.shape[2]
    if COUNT == 1:
        columns = (tile.reshape(LANES, WIDTH),)
    else:
        low, high = tile.reshape(LANES, WIDTH, 2, COUNT // 2).permute(0, 1, 3, 2).split()
        columns = columns_of(low) + columns_of(high)
    return columns
