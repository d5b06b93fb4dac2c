"""From a quantised checkpoint's tensors to the one layout that `Matrix` has for each kind."""

import torch
from torch import Tensor

from snugllm.kernels.matrix import Layout
from snugllm.spec.formats import WeightFormat
from snugllm.spec.sizes import ceil_div


def repack_values(stored: Tensor, stored_as: WeightFormat, layout: Layout, rows: int) -> Tensor:
    part = stored_as.values
    if stored_as.kind != "int4":
        return stored
    if part.block == (1, 8):
        return (stored.T if part.transposed else stored).contiguous().view(torch.uint8)
    nibbles = _unpack_rows(stored, stored_as)[:, :rows]  # Packed by rows, values are stored transposed.
    nibbles = torch.nn.functional.pad(nibbles, (0, 0, 0, 2 * layout.pitch - layout.columns))
    return (nibbles[0::2] | nibbles[1::2] << 4).T


def repack_scales(stored: Tensor, stored_as: WeightFormat, layout: Layout, rows: int) -> Tensor:
    """Where a block would straddle two joined matrices, the layout's blocks are lower, and scales repeat."""
    assert stored_as.scales
    by_group = stored if stored_as.scales.transposed else stored.reshape(-1, layout.groups).T
    height = stored_as.block[0] if by_group.shape[1] == ceil_div(rows, stored_as.block[0]) else 1
    index = torch.arange(0, rows, layout.scale_rows) // height
    return by_group.float()[:, index.clamp_(max=by_group.shape[1] - 1)]


def repack_zeros(stored: Tensor, stored_as: WeightFormat, layout: Layout, rows: int) -> Tensor:
    assert stored_as.zeros
    return _unpack_rows(stored if stored_as.zeros.transposed else stored.T, stored_as)[:, :rows] + stored_as.zero_offset


def _unpack_rows(words: Tensor, stored_as: WeightFormat) -> Tensor:
    """[n, rows / 8] int32 to [n, rows] uint8."""
    packed = words.contiguous().view(torch.uint8).unflatten(1, (-1, 4))
    nibbles = packed.new_empty(*words.shape, 8)
    for place, row in enumerate(stored_as.nibble_rows):
        nibbles[..., row] = packed[..., place // 2] >> 4 * (place % 2) & 15
    return torch.flatten(nibbles, 1)
