"""An int8 weight, as in GGUF's Q8_0, is a signed byte times the float16 scale of its group."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.scales import (
    byte_levels,
    decode_scaled_values,
    grouped_scratch,
    random_signs,
    scales_of_rows,
    split_groups,
)
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_DUMMY_DEVIATION = 74  # of random bytes


class Int8Codec(Codec):
    decode_tile = staticmethod(decode_scaled_values)

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {
            "values": TensorSpec((layout.rows, layout.columns), torch.uint8),
            "scales": TensorSpec((layout.groups, layout.rows), torch.float16),
        }

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        assert matrix.scales is not None
        weights = split_groups(matrix.values[rows.start : rows.stop].view(torch.int8), matrix.layout)
        return weights.mul_(scales_of_rows(matrix.scales, matrix.layout, rows)).flatten(1)

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return grouped_scratch(layout, rows)

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        else:
            random_signs(tensor.fill_(deviation / _DUMMY_DEVIATION), generator)

    @staticmethod
    @triton.jit
    def decode_values(stored: tl.tensor) -> tl.tensor:
        return byte_levels(stored ^ 0x80)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        return scales.to(tl.float32), 0.0
