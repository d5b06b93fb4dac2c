"""This converts a rank's share of a checkpoint's matrix to the tensors of its codec, as the format describes it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout
from snugllm.kernels.codecs.nibbles import split_nibbles
from snugllm.model.weights.conversions import CONVERSIONS
from snugllm.spec.formats import Part, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div

_NIBBLES = 8  # in a 32-bit word
_SYMMETRIC_ZERO = 8


@dataclass(frozen=True, slots=True)
class Repacker:
    """A repacker converts one part of one matrix. `columns` starts where a block does, and `rows` anywhere."""

    stored_as: WeightFormat
    part: Part
    layout: Layout
    rows: Cut
    columns: Cut

    def values(self, stored: Tensor) -> Tensor:
        """Convert the rank's window of the values, or a run of its rows."""
        by_column = self._columns_first(self._converted(stored))
        if self.part.nibble_rows:
            missing_columns = 2 * self.layout.pitch - self.layout.columns
            nibbles = torch.nn.functional.pad(self._unpack_rows(by_column), (0, 0, 0, missing_columns))
            return (nibbles[0::2] | nibbles[1::2] << 4).T
        if self.part.block[1] > 1:  # Several weights share an element, and their bytes stay as they are.
            return self.layout.codec.pack(by_column.T.contiguous().view(torch.uint8))
        return by_column.T

    def by_group(self, stored: Tensor) -> Tensor:
        """Convert the rank's share of scales or extras, which are given whole."""
        stored = self._converted(stored.reshape(-1, 1) if stored.dim() < 2 else stored.flatten(1))
        own = self.columns.own
        width = self.part.block[1]
        groups = self._columns_first(stored)[own.start // width : ceil_div(own.stop, width)]
        if self.part.nibble_rows:
            return self._zero_points(groups, whole=stored)
        return self._scales(groups)

    def run_by_group(self, stored: Tensor) -> Tensor:
        """Convert a run of rows of scales, where each row has its own and the rank has all the columns."""
        return self._converted(stored).T

    def _scales(self, groups: Tensor) -> Tensor:
        """Where a join or a cut falls inside a block, the layout's blocks are lower, and scales repeat."""
        stored_rows = groups.shape[1]
        if stored_rows == 1:
            return groups.float().expand(-1, ceil_div(len(self.rows), self.layout.scale_rows))
        height = self.part.block[0]
        if stored_rows != ceil_div(self.rows.whole, height):  # It has one a row.
            height = 1
        own = self.rows.own
        if stored_rows == self.rows.whole and self.layout.scale_rows == 1:
            return groups[:, own.start : own.stop]
        index = torch.arange(own.start, own.stop, self.layout.scale_rows) // height
        return groups.float()[:, index]

    def _zero_points(self, groups: Tensor, *, whole: Tensor) -> Tensor:
        """Unpack the rank's zero points.

        Symmetric GPTQ has a zero of 8, which writers store as 7 or as 8, whatever format they declare. A matrix whose
        zeros vary further is asymmetric, as a config may allow for some modules.
        """
        own = self.rows.own
        zeros = self._unpack_rows(groups[:, own.start // _NIBBLES : ceil_div(own.stop, _NIBBLES)])
        if self.stored_as.symmetric and _are_alike(whole):
            return torch.full_like(zeros, _SYMMETRIC_ZERO)
        return zeros + self.stored_as.zero_offset

    def _converted(self, stored: Tensor) -> Tensor:
        return CONVERSIONS[self.part.conversion](stored) if self.part.conversion else stored

    def _columns_first(self, stored: Tensor) -> Tensor:
        return stored if self.part.transposed else stored.T

    def _unpack_rows(self, words: Tensor) -> Tensor:
        """Turn int32 of `[n, the words that hold the rank's rows]` into uint8 of `[n, the rank's rows]`."""
        packed = torch.flatten(words).contiguous().view(torch.uint8).view(*words.shape, 4)
        nibbles = packed.new_empty(*words.shape, _NIBBLES)
        for place, row in enumerate(self.part.nibble_rows):
            nibbles[..., row] = packed[..., place // 2] >> 4 * (place % 2) & 15
        first = self.rows.own.start % _NIBBLES
        return torch.flatten(nibbles, 1)[:, first : first + len(self.rows)]


def _are_alike(words: Tensor) -> bool:
    """Tell whether the nibbles of these words differ by at most one."""
    nibbles = split_nibbles(torch.flatten(words).view(torch.uint8))
    return bool(nibbles.max() - nibbles.min() <= 1)
