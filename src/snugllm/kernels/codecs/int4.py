"""An int4 weight is a nibble, less its group's zero point, times its group's scale.

A byte holds two nibbles, the first in its low half, and a row is padded to whole 32-bit words. The zero points are the
matrix's `extras`, and are all 8 if it has none.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.nibbles import SMALL_UNIT, WORD_UNIT, field_factors, nibble_levels, split_nibbles
from snugllm.kernels.codecs.scales import (
    grouped_scratch,
    join_groups,
    load_group_scales,
    scales_of_rows,
    split_groups,
    spread,
)
from snugllm.kernels.target import compiles_to_ptx
from snugllm.spec.formats import PartName
from snugllm.spec.sizes import round_up

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_USUAL_ZERO = 8
_DUMMY_DEVIATION = 4.6  # of random odd nibbles


class Int4Codec(Codec):
    low_bits = 4
    weights_per_element = 2
    word_unit = WORD_UNIT
    has_offsets = True

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        by_group = (layout.groups, layout.scale_pitch)
        return {
            "values": TensorSpec((layout.rows, round_up(layout.columns, 8) // 2), torch.uint8, loading_bytes=8),
            "scales": TensorSpec(by_group),
            "extras": TensorSpec(by_group, torch.uint8, loading_bytes=8),
        }

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        assert matrix.scales is not None
        layout = matrix.layout
        nibbles = split_nibbles(matrix.values[rows.start : rows.stop])
        weights = split_groups(nibbles[:, : layout.columns], layout)
        if matrix.extras is None:
            weights -= _USUAL_ZERO
        else:
            weights -= scales_of_rows(matrix.extras, layout, rows)
        weights *= scales_of_rows(matrix.scales, layout, rows)
        return join_groups(weights, layout)

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return grouped_scratch(layout, rows)

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator).bitwise_or_(0x11)  # Odd nibbles are centred on the zero.
        elif part == "scales":
            tensor.fill_(deviation / _DUMMY_DEVIATION)
        else:
            tensor.fill_(_USUAL_ZERO)

    @staticmethod
    @triton.jit
    def decode_tile(
        values: tl.tensor,
        scales: tl.tensor,
        extras: tl.tensor,
        row: tl.tensor,
        first: int,
        dtype: tl.constexpr,
        LAYOUT: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> tl.tensor:
        rows = values + row.to(tl.int64) * LAYOUT.pitch
        packed = load_columns(rows, tl.multiple_of(first // 2, BLOCK_K // 2), LAYOUT.pitch, BLOCK_K // 2)
        UNIT: tl.constexpr = SMALL_UNIT if compiles_to_ptx() and dtype == tl.bfloat16 else 1
        levels = nibble_levels(packed, dtype, UNIT)
        if extras is not None:
            zeros = (load_group_scales(extras, row, first, LAYOUT, BLOCK_K).to(tl.float32) - 8) * UNIT
            levels -= spread(zeros.to(levels.dtype), BLOCK_K)
        return levels.to(dtype) * spread(load_group_scales(scales, row, first, LAYOUT, BLOCK_K) * (1 / UNIT), BLOCK_K)

    @staticmethod
    @triton.jit
    def decode_word(planes: tl.tuple, x: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
        return field_factors(planes[0], x, 4 * PLACE, 4)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        scale = scales.to(tl.float32)
        return scale, -scale * (8.0 if extras is None else extras.to(tl.float32))
