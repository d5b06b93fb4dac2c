"""From a rank's part of a checkpoint's matrix to the one layout that `Matrix` has for each kind."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout
from snugllm.spec.formats import Part, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div


@dataclass(frozen=True, slots=True)
class Repacker:
    """`columns` starts where a block does, and `rows` anywhere."""

    stored_as: WeightFormat
    layout: Layout
    rows: Cut
    columns: Cut

    def values(self, stored: Tensor) -> Tensor:
        """These come as the rank's window, or a run of its rows. Scales and zeros come whole."""
        part, layout = self.stored_as.values, self.layout
        stored = stored if part.transposed else stored.T
        if part.block[0] == 1:
            own = stored.T
            return own.contiguous().view(torch.uint8) if layout.kind == "int4" else own
        nibbles = torch.nn.functional.pad(self._unpack_rows(stored), (0, 0, 0, 2 * layout.pitch - layout.columns))
        return (nibbles[0::2] | nibbles[1::2] << 4).T

    def scales(self, stored: Tensor) -> Tensor:
        """Where a join or a cut falls inside a block, the layout's blocks are lower, and scales repeat."""
        part, rows = self.stored_as.scales, self.rows
        assert part
        by_group = self._by_column(stored.reshape(-1, 1) if stored.dim() < 2 else stored, part)
        height = part.block[0] if by_group.shape[1] == ceil_div(rows.whole, part.block[0]) else 1
        index = torch.arange(rows.own.start, rows.own.stop, self.layout.scale_rows) // height
        return by_group.float()[:, index.clamp_(max=by_group.shape[1] - 1)]

    def zeros(self, stored: Tensor) -> Tensor:
        """Unpack the rank's zero points.

        Symmetric GPTQ has a zero of 8, which writers store as 7 or as 8, whatever format they declare. A matrix whose
        zeros vary further is asymmetric, as a config may allow for some modules.
        """
        assert self.stored_as.zeros
        own = self.rows.own
        words = self._by_column(stored, self.stored_as.zeros)[:, own.start // 8 : ceil_div(own.stop, 8)]
        zeros = self._unpack_rows(words)
        if self.stored_as.symmetric and _are_alike(stored):
            return torch.full_like(zeros, 8)
        return zeros + self.stored_as.zero_offset

    def _by_column(self, stored: Tensor, part: Part) -> Tensor:
        """The rank's columns, as the first dimension."""
        own, width = self.columns.own, part.block[1]
        return (stored if part.transposed else stored.T)[own.start // width : ceil_div(own.stop, width)]

    def _unpack_rows(self, words: Tensor) -> Tensor:
        """[n, the words that hold them] int32 to [n, the rank's rows] uint8."""
        own = self.rows.own
        packed = torch.flatten(words).contiguous().view(torch.uint8).view(*words.shape, 4)
        nibbles = packed.new_empty(*words.shape, 8)
        for place, row in enumerate(self.stored_as.nibble_rows):
            nibbles[..., row] = packed[..., place // 2] >> 4 * (place % 2) & 15
        return torch.flatten(nibbles, 1)[:, own.start % 8 : own.start % 8 + len(own)]


def _are_alike(words: Tensor) -> bool:
    """Tell whether the nibbles of these words differ by at most one."""
    pairs = torch.flatten(words).view(torch.uint8)
    nibbles = torch.cat([pairs & 15, pairs >> 4])
    return bool(nibbles.max() - nibbles.min() <= 1)
