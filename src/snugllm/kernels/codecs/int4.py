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

# A selector of 8 spreads the sign of a low nibble's byte, which gives 0. The factors are 2**127 and 2**123.
# A zero that the assembler cannot foresee is mixed into them, or it would load the constant again for every use.
_SMALL_LEVELS = tl.constexpr("""{
    .reg .b32 low, high, factors, offsets;
    and.b32 low, $4, 0x0F0F0F0F;
    and.b32 high, $4, 0xF0F0F0F0;
    mov.b32 factors, %nsmid;
    shr.b32 factors, factors, 16;
    or.b32 factors, factors, 0x7D007F00;
    mov.b32 offsets, 0xBE00BE00;
    prmt.b32 $0, low, high, 0x8480;
    prmt.b32 $1, low, high, 0x8581;
    prmt.b32 $2, low, high, 0x8682;
    prmt.b32 $3, low, high, 0x8783;
    fma.rn.bf16x2 $0, $0, factors, offsets;
    fma.rn.bf16x2 $1, $1, factors, offsets;
    fma.rn.bf16x2 $2, $2, factors, offsets;
    fma.rn.bf16x2 $3, $3, factors, offsets;
}""")


class Int4Codec(Codec):
    native_id = 2
    weights_per_element = 2
    word_unit = 2.0**-64
    usual_zero = _USUAL_ZERO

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
        packed = matrix.values[rows.start : rows.stop]
        nibbles = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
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
        UNIT: tl.constexpr = 1 / 64 if compiles_to_ptx() and dtype == tl.bfloat16 else 1
        levels = (_levels(packed, dtype) if UNIT == 1 else _small_levels(packed)).reshape(row.shape[0], BLOCK_K)
        if extras is not None:
            zeros = (load_group_scales(extras, row, first, LAYOUT, BLOCK_K).to(tl.float32) - 8) * UNIT
            levels -= spread(zeros.to(levels.dtype), BLOCK_K)
        return levels.to(dtype) * spread(load_group_scales(scales, row, first, LAYOUT, BLOCK_K) * (1 / UNIT), BLOCK_K)

    @staticmethod
    @triton.jit
    def decode_word(words: tl.tensor, x: tl.tensor, PLACE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        """Mask the nibble where it lies, and read the word as a subnormal float32, which counts in units of 2**-149.

        That holds for the low 24 bits, so only the last two nibbles need a shift.
        """
        if PLACE >= 6:
            words >>= 8
        SHIFT: tl.constexpr = 4 * (PLACE - 2 if PLACE >= 6 else PLACE)
        return (words & (15 << SHIFT)).to(tl.float32, bitcast=True), x * 2.0 ** (149 - 64 - SHIFT)


@triton.jit
def _levels(packed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return each byte's two nibbles, less 8, as 16-bit floats. Decoding bounds int4, so this converts nothing.

    One multiply-add copies the byte to both halves of a register and adds an exponent to each. A mask leaves one
    nibble in each mantissa, where it counts in ones above a power of two. Keep the constants scalar: with a
    tensor among them, Triton sends the decoded tile through shared memory.
    """
    if dtype == tl.bfloat16:
        pair = (packed.to(tl.uint32) * 0x8001 + 0x41804300) & 0x41F8430F
        low = pair.to(tl.uint16).to(tl.bfloat16, bitcast=True) - (128.0 + 8)
        high = (pair >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True) - (16.0 + 8)
    else:
        pair = (packed.to(tl.uint32) * 0x10001 + 0x54006400) & 0x54F0640F
        low = pair.to(tl.uint16).to(tl.float16, bitcast=True) - (1024.0 + 8)
        high = (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True) - (64.0 + 8)
    return tl.join(low, high)


@triton.jit
def _small_levels(packed: tl.tensor) -> tl.tensor:
    """Return a 64th of what `_levels` does, in bfloat16, with 10 of NVIDIA's instructions for 8 weights and not 16.

    A permutation puts each byte's two nibbles, where they lie, in the halves of a register. Read as bfloat16, a half is
    subnormal, and so in proportion to its bits. A multiply-add scales both up, and takes the 8 off.
    """
    pair = tl.inline_asm_elementwise(_SMALL_LEVELS, "=r,=r,=r,=r,r", [packed], tl.uint32, is_pure=True, pack=4)
    low = pair.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    high = (pair >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return tl.join(low, high)
