"""Codecs whose weights share a scale in blocks decode with these functions, in torch and in Triton.

Scales go by group first, as kernels read them: their shape is `[groups, scale_pitch]`. So do zero points.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout


def split_groups(values: Tensor, layout: "Layout") -> Tensor:
    """Copy `[rows, columns]` into float32 of `[rows, groups, group]`. The end of a ragged group is left unset."""
    group = min(layout.group, layout.columns)
    grouped = values.new_empty(len(values), layout.groups, group, dtype=torch.float32)
    join_groups(grouped, layout).copy_(values)
    return grouped


def join_groups(grouped: Tensor, layout: "Layout") -> Tensor:
    """Return a view of `[rows, groups, group]` as `[rows, columns]`."""
    return grouped.flatten(1)[:, : layout.columns]


def scales_of_rows(scales: Tensor, layout: "Layout", rows: range) -> Tensor:
    """Return the scales, or the zero points, of some rows as float32 of `[rows, groups, 1]`."""
    own = torch.arange(rows.start, rows.stop, device=scales.device) // layout.scale_rows
    return scales.T[own, :, None].float()


def random_signs(scales: Tensor, generator: torch.Generator) -> None:
    """Negate about half of some dummy scales, which centres weights whose codes are off centre."""
    scales.mul_(torch.empty_like(scales, dtype=torch.int8).random_(0, 2, generator=generator).mul_(2).sub_(1))


def grouped_scratch(layout: "Layout", rows: int) -> int:
    """Return the bytes of some rows in groups, with two more for each weight on its way there, and of their scales."""
    padded_columns = layout.groups * min(layout.group, layout.columns)
    return rows * (6 * padded_columns + 16 * (layout.groups + 2))


@triton.jit
def load_group_scales(
    scales: tl.tensor, row: tl.tensor, first: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load the scale, or the zero point, of each group in a tile."""
    GROUPS: tl.constexpr = max(1, BLOCK_K // LAYOUT.group)
    group = first // LAYOUT.group + tl.arange(0, GROUPS)
    if LAYOUT.groups % GROUPS != 0:
        group = tl.minimum(group, LAYOUT.groups - 1)
    if LAYOUT.scales_size >= 2**31:  # as in a table of n-grams
        group = group.to(tl.int64)
    return tl.load(scales + group[None, :] * LAYOUT.scale_pitch + (row // LAYOUT.scale_rows)[:, None])


@triton.jit
def load_groups(
    scales: tl.tensor, extras: tl.tensor, row: tl.tensor, first: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Load the scale of each group in a tile, and the extra that it has a share in. Without extras, that is 0."""
    if extras is None:
        own_extras = 0
    elif LAYOUT.extras_group >= BLOCK_K:
        own_extras = tl.load(extras + first // LAYOUT.extras_group * LAYOUT.scale_pitch + row)[:, None]
    else:
        column = tl.minimum(first + tl.arange(0, BLOCK_K // LAYOUT.group) * LAYOUT.group, LAYOUT.columns - 1)
        own_extras = tl.load(extras + (column // LAYOUT.extras_group * LAYOUT.scale_pitch)[None, :] + row[:, None])
    return load_group_scales(scales, row, first, LAYOUT, BLOCK_K), own_extras


@triton.jit
def load_factors(
    scales: tl.tensor, extras: tl.tensor, row: tl.tensor, first: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Return what the codec's `decode_factors` makes of each group in a tile."""
    own_scales, own_extras = load_groups(scales, extras, row, first, LAYOUT, BLOCK_K)
    return LAYOUT.codec.decode_factors(own_scales, own_extras, LAYOUT)


@triton.jit
def spread(by_group: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Give each weight of a tile its group's entry."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    return tl.broadcast_to(by_group[:, :, None], (ROWS, GROUPS, BLOCK_K // GROUPS)).reshape(ROWS, BLOCK_K)
