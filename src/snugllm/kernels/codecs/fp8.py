"""An fp8 weight is an e4m3 value times the scale of its block, which is a float32, or in MXFP8 a power of two."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.exponents import decode_exponents, nearest_exponent, powers_of_two
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.scales import (
    grouped_scratch,
    join_groups,
    load_factors,
    scales_of_rows,
    split_groups,
    spread,
)
from snugllm.kernels.fp8 import FP8, widen
from snugllm.spec.formats import PartName
from snugllm.spec.machine import Gpu

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_NEGATIVE_ZERO = 0x80
_DUMMY_DEVIATION = 0.6  # of the values that are drawn


class Fp8Codec(Codec):
    suits_fp8_instructions = True

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {
            "values": TensorSpec((layout.rows, layout.columns), FP8, loading_bytes=2),
            "scales": TensorSpec((layout.groups, layout.scale_pitch), torch.float32),
        }

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        """Decode as `widen` does, through 1/256 of each value, which is faster than torch's own conversion."""
        layout = matrix.layout
        bits = matrix.values[rows.start : rows.stop].view(torch.int8).to(torch.int16)
        bits.mul_(128).bitwise_and_(~0x4000)
        weights = split_groups(bits.view(torch.float16), layout)
        weights *= self.group_scales(matrix, rows) * 256
        return join_groups(weights, layout)

    def group_scales(self, matrix: "Matrix", rows: range) -> Tensor:
        """Return the scales of some rows as float32 of `[rows, groups, 1]`."""
        assert matrix.scales is not None
        return scales_of_rows(matrix.scales, matrix.layout, rows)

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return grouped_scratch(layout, rows)

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "scales":
            tensor.fill_(deviation / _DUMMY_DEVIATION)
            return
        bits = tensor.view(torch.uint8).random_(0, 256, generator=generator)
        bits.bitwise_and_(0xBF).bitwise_or_(1)  # Values stay under 2, and are neither NaN nor -0.

    def adapt(self, values: Tensor, gpu: Gpu) -> None:
        """Turn -0 into 0 for a GPU whose fp8 instructions read that byte as NaN."""
        if gpu.fp8 == "e4m3fnuz":
            bits = values.view(torch.uint8)
            bits.masked_fill_(bits == _NEGATIVE_ZERO, 0)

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
        tile = widen(load_columns(rows, first, LAYOUT.pitch, BLOCK_K), tl.float32)
        scale, _ = load_factors(scales, extras, row, first, LAYOUT, BLOCK_K)
        return (tile * spread(scale, BLOCK_K)).to(dtype)

    @staticmethod
    @triton.jit
    def decode_values(stored: tl.tensor) -> tl.tensor:
        return widen(stored, tl.float32)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        return scales, 0.0


class Mxfp8Codec(Fp8Codec):
    """Each 32 weights have an e8m0 scale. Such narrow groups gain little from fp8 instructions."""

    suits_fp8_instructions = False
    decode_factors = staticmethod(decode_exponents)

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {**super().tensors(layout), "scales": TensorSpec((layout.groups, layout.rows), torch.uint8)}

    def group_scales(self, matrix: "Matrix", rows: range) -> Tensor:
        assert matrix.scales is not None
        return powers_of_two(matrix.scales.T[rows.start : rows.stop, :, None])

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "scales":
            tensor.fill_(nearest_exponent(deviation / _DUMMY_DEVIATION))
        else:
            super().fill_dummy(part, tensor, deviation=deviation, generator=generator)
