"""An int8 weight, as in GGUF's Q8_0, is a signed byte times the float16 scale of its group."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.nibbles import WORD_UNIT, field_factors
from snugllm.kernels.codecs.scales import (
    grouped_scratch,
    load_group_scales,
    random_signs,
    scales_of_rows,
    split_groups,
    spread,
)
from snugllm.kernels.target import compiles_to_ptx
from snugllm.kernels.tuples import side_by_side
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_DUMMY_DEVIATION = 74  # of random bytes

# Each byte of a word, raised by 128, goes to the bottom of the float32 for 2**23.
_IN_MANTISSAS = tl.constexpr("""{
    .reg .b32 raised;
    xor.b32 raised, $4, 0x80808080;
    prmt.b32 $0, raised, 0x4B000000, 0x7650;
    prmt.b32 $1, raised, 0x4B000000, 0x7651;
    prmt.b32 $2, raised, 0x4B000000, 0x7652;
    prmt.b32 $3, raised, 0x4B000000, 0x7653;
}""")


class Int8Codec(Codec):
    word_unit = WORD_UNIT
    has_offsets = True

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
        stored = load_columns(values + row.to(tl.int64) * LAYOUT.pitch, first, LAYOUT.pitch, BLOCK_K)
        scale = load_group_scales(scales, row, first, LAYOUT, BLOCK_K).to(tl.float32)
        return (_widen(stored) * spread(scale, BLOCK_K)).to(dtype)

    @staticmethod
    @triton.jit
    def load_words(rows: tl.tensor, extras: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        """Return the first four of each 8 bytes as one word, and the last four as another."""
        words = (rows + column).to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 4)[None, :]
        halves = (tl.load(words, eviction_policy="evict_first"), tl.load(words + 4, eviction_policy="evict_first"))
        first, last = side_by_side(halves).reshape(rows.shape[0], 4, 2).split()
        return first, last

    @staticmethod
    @triton.jit
    def decode_word(planes: tl.tuple, x: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
        """A code is 128 above its byte."""
        return field_factors(planes[PLACE // 4] ^ -0x7F7F7F80, x, 8 * (PLACE % 4), 8)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        scale = scales.to(tl.float32)
        return scale, scale * -128


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    """Return signed bytes in float32. At 2**23 a mantissa counts in ones, which is faster than a conversion."""
    if compiles_to_ptx():
        bits = tl.inline_asm_elementwise(_IN_MANTISSAS, "=r,=r,=r,=r,r", [stored], tl.uint32, is_pure=True, pack=4)
    else:
        bits = stored.to(tl.uint32) ^ 0x4B000080
    return bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
