"""A 4-bit float, e2m1, is a sign and one of eight magnitudes. MXFP4 and NVFP4 differ in their scales.

Checkpoints have the sign in a nibble's highest bit, and the even column in a byte's low nibble. Here the sign is the
lowest bit, and the even column is the high nibble. One multiplication then moves all four fields of a byte to their
places in two bfloat16, without any of them meeting. A row is padded to whole chunks of 32.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.exponents import decode_exponents, nearest_exponent, powers_of_two
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.nibbles import split_halves
from snugllm.kernels.codecs.scales import grouped_scratch, load_factors, load_groups, split_groups, spread
from snugllm.kernels.fp8 import FP8
from snugllm.kernels.target import compiles_to_ptx
from snugllm.spec.formats import WHOLE, PartName
from snugllm.spec.sizes import round_up

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_LEVELS = [sign * magnitude for magnitude in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0) for sign in (1, -1)]
_PAIRS = [[first, second] for first in _LEVELS for second in _LEVELS]  # by byte
_DUMMY_DEVIATION = 2.93  # of random nibbles
_FP8_ONE = 0x38

# In its place in a bfloat16 or a float32, a magnitude has 2**-126 of its value. Its smallest is subnormal, as in e2m1.
_EVEN_TO_LOW = tl.constexpr(2**1 + 2**11)
_ODD_TO_HIGH = tl.constexpr(2**21 + 2**31)
_FIELDS = tl.constexpr(0x81C0)
_SCALE_SHIFT = tl.constexpr(94)  # A scale makes up for this much of the 126. With all of it, one of 4 would overflow.

# This does what `decode_small_tile` spells out. Left to itself, LLVM swaps the halves of each pair twice.
_SCALED_PAIR = tl.constexpr(f"""{{
    .reg .b32 pair, factors, zeros;
    mul.lo.u32 pair, $1, {_EVEN_TO_LOW.value + _ODD_TO_HIGH.value};
    and.b32 pair, pair, {_FIELDS.value * 0x10001};
    mov.b32 factors, {{$2, $2}};
    mov.b32 zeros, 0x80008000;
    fma.rn.bf16x2 $0, pair, factors, zeros;
}}""")

# These are the same steps for the four bytes of a word, each of whose pairs is then multiplied by a pair of inputs.
_WORD_PRODUCTS = tl.constexpr(
    "{ .reg .b32 pair, sums; mov.b32 sums, 0;"
    + "".join(
        f"prmt.b32 pair, $1, 0, {0x4440 + byte};"
        f"mul.lo.u32 pair, pair, {_EVEN_TO_LOW.value + _ODD_TO_HIGH.value};"
        f"and.b32 pair, pair, {_FIELDS.value * 0x10001};"
        f"fma.rn.bf16x2 sums, pair, ${2 + byte}, sums;"
        for byte in range(4)
    )
    + "mov.b32 $0, sums; }"
)

# This joins two inputs, and multiplies them by 2**62, which puts their products in the unit of a word.
_SCALED_INPUTS = tl.constexpr("""{
    .reg .b32 pair, factors, zeros;
    mov.b32 pair, {$1, $2};
    mov.b32 factors, 0x5E805E80;
    mov.b32 zeros, 0x80008000;
    fma.rn.bf16x2 $0, pair, factors, zeros;
}""")


class Fp4Codec(Codec):
    low_bits = 4
    weights_per_element = 2
    word_unit = 2.0**-64
    tile_unit = 2.0 ** (_SCALE_SHIFT.value - 126)

    decode_small_scales: ClassVar[Any]
    """The Triton function `decode_small_scales(scales, extras)` returns each scale times 2**94, in bfloat16."""

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {
            "values": TensorSpec((layout.rows, round_up(layout.columns, 32) // 2), torch.uint8),
            "scales": TensorSpec((layout.groups, layout.rows), torch.uint8),
        }

    def pack(self, values: Tensor) -> Tensor:
        """Move each field, and pad the rows."""
        packed = (values & 0x07) << 5
        packed |= (values & 0x08) << 1
        packed |= (values & 0x70) >> 3
        packed |= values >> 7
        return torch.nn.functional.pad(packed, (0, -values.shape[1] % 16))

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        packed = matrix.values[rows.start : rows.stop, : matrix.layout.columns // 2]
        pairs = torch.tensor(_PAIRS, dtype=torch.float16, device=packed.device).view(torch.int32).flatten()
        levels = pairs.index_select(0, packed.flatten().int()).view(torch.float16).view(len(rows), -1)
        weights = split_groups(levels, matrix.layout)
        weights *= self.group_scales(*(part.T[rows.start : rows.stop, :, None] for part in matrix.parts[1:]))
        return weights.flatten(1)

    @abstractmethod
    def group_scales(self, *parts: Tensor) -> Tensor:
        """Return the float32 scale of each group, given the scales and any extras as [rows, count, 1]."""

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return grouped_scratch(layout, rows) + 4 * len(_PAIRS)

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
        packed = _load_bytes(values, row, first, LAYOUT, BLOCK_K)
        levels = tl.join(_small_level(packed, 0), _small_level(packed, 1)).reshape(row.shape[0], BLOCK_K) * 2.0**126
        scale, _ = load_factors(scales, extras, row, first, LAYOUT, BLOCK_K)
        return (levels * spread(scale, BLOCK_K)).to(dtype)

    @staticmethod
    @triton.jit
    def decode_small_tile(
        values: tl.tensor,
        scales: tl.tensor,
        extras: tl.tensor,
        row: tl.tensor,
        first: int,
        dtype: tl.constexpr,
        LAYOUT: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> tl.tensor:
        packed = _load_bytes(values, row, first, LAYOUT, BLOCK_K)
        own_scales, own_extras = load_groups(scales, extras, row, first, LAYOUT, BLOCK_K)
        factor = spread(LAYOUT.codec.decode_small_scales(own_scales, own_extras), BLOCK_K // 2)
        if compiles_to_ptx():
            pair = tl.inline_asm_elementwise(_SCALED_PAIR, "=r,r,h", [packed, factor], tl.uint32, is_pure=True, pack=1)
            weights = split_halves(pair)
        else:
            weights = split_halves(packed * (_EVEN_TO_LOW + _ODD_TO_HIGH) & _FIELDS * 0x10001) * factor[:, :, None]
        return weights.reshape(row.shape[0], BLOCK_K)

    @staticmethod
    @triton.jit
    def decode_word(planes: tl.tuple, x: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
        packed = planes[0].to(tl.uint32) >> 8 * (PLACE // 2) & 255
        return _small_level(packed, PLACE % 2), x * (2.0**126 * LAYOUT.codec.word_unit)

    @staticmethod
    @triton.jit
    def multiply_word(words: tl.tensor, x: tl.tuple) -> tl.tensor:
        """Each half of a register sums four products, and rounds about as much as a decoded bfloat16 weight does."""
        pairs = tl.tuple([])
        for place in tl.static_range(0, 8, 2):
            both = [x[place], x[place + 1]]
            pairs += (tl.inline_asm_elementwise(_SCALED_INPUTS, "=r,h,h", both, tl.int32, is_pure=True, pack=1),)
        operands = [words, pairs[0], pairs[1], pairs[2], pairs[3]]
        sums = tl.inline_asm_elementwise(_WORD_PRODUCTS, "=r,r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)
        return (sums << 16).to(tl.float32, bitcast=True) + (sums & -0x10000).to(tl.float32, bitcast=True)


class Mxfp4Codec(Fp4Codec):
    """Each 32 weights have an e8m0 scale."""

    gains_on_left = True
    decode_factors = staticmethod(decode_exponents)

    def group_scales(self, *parts: Tensor) -> Tensor:
        return powers_of_two(*parts)

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        else:
            tensor.fill_(nearest_exponent(deviation / _DUMMY_DEVIATION))

    @staticmethod
    @triton.jit
    def decode_small_scales(scales: tl.tensor, extras: tl.tensor) -> tl.tensor:
        return (scales.to(tl.uint32) + _SCALE_SHIFT << 7).to(tl.uint16).to(tl.bfloat16, bitcast=True)


class Nvfp4Codec(Fp4Codec):
    """Each 16 weights have an e4m3 scale, which is never negative. The extras hold a float32 factor for each row.

    Checkpoints have one such factor for a matrix, and so matrices that are joined have several.
    """

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {**super().tensors(layout), "extras": TensorSpec((1, layout.rows), torch.float32)}

    def extras_group(self, layout: "Layout") -> int:
        return WHOLE

    def group_scales(self, *parts: Tensor) -> Tensor:
        scales, factors = parts
        return scales.view(FP8).float() * factors

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        else:
            tensor.fill_(_FP8_ONE if part == "scales" else deviation / _DUMMY_DEVIATION)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        return _widen_scales(scales) * extras, 0.0

    @staticmethod
    @triton.jit
    def decode_small_scales(scales: tl.tensor, extras: tl.tensor) -> tl.tensor:
        return (_widen_scales(scales) * (extras * 2.0**_SCALE_SHIFT)).to(tl.bfloat16)


@triton.jit
def _widen_scales(scales: tl.tensor) -> tl.tensor:
    """Moved to their places in a float32, the fields of an e4m3 give 2**-120 of its value."""
    return (scales.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _load_bytes(
    values: tl.tensor, row: tl.tensor, first: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return a tile's bytes as uint32."""
    rows = values + row.to(tl.int64) * LAYOUT.pitch
    return load_columns(rows, tl.multiple_of(first // 2, BLOCK_K // 2), LAYOUT.pitch, BLOCK_K // 2).to(tl.uint32)


@triton.jit
def _small_level(packed: tl.tensor, IS_ODD: tl.constexpr) -> tl.tensor:
    """Return 2**-126 of the value of each byte's even or odd column, in float32."""
    MOVE: tl.constexpr = _ODD_TO_HIGH if IS_ODD else _EVEN_TO_LOW << 16
    return (packed * MOVE & _FIELDS << 16).to(tl.float32, bitcast=True)
