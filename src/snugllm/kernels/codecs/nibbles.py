"""Codecs of few bits decode nibbles with these functions. Decoding bounds them, so none converts an integer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WORD_UNIT = 2.0**-64
"""This is the `word_unit` of a codec that multiplies with `field_factors`."""

SMALL_UNIT = tl.constexpr(1 / 64)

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


def split_nibbles(packed: Tensor) -> Tensor:
    """Give each nibble a byte of its own, the low one first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """Put each two neighbours in one byte, the first in its low half."""
    pairs = nibbles.contiguous().view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


@triton.jit
def field_factors(words: tl.tensor, x: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tuple:
    """Return the factors that `decode_word` does, for the field of BITS bits that starts at bit SHIFT.

    The field is masked where it lies, and the word is read as a subnormal float32, which counts in units of 2**-149.
    That holds for the low 24 bits, so only the last byte needs a shift.
    """
    if SHIFT >= 24:
        words >>= 8
    PLACE: tl.constexpr = SHIFT - 8 if SHIFT >= 24 else SHIFT
    return (words & ((2**BITS - 1) << PLACE)).to(tl.float32, bitcast=True), x * 2.0 ** (149 - 64 - PLACE)


@triton.jit
def nibble_levels(packed: tl.tensor, dtype: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """Return the nibbles of [rows, bytes], less 8, as 16-bit floats times UNIT.

    UNIT is 1, or else `SMALL_UNIT`, which is cheaper but only for bfloat16 in NVIDIA's instructions.
    """
    levels = _levels(packed, dtype) if UNIT == 1 else _small_levels(packed)
    return levels.reshape(packed.shape[0], 2 * packed.shape[1])


@triton.jit
def _levels(packed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return each byte's two nibbles, less 8.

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
    return split_halves(pair)


@triton.jit
def split_halves(pair: tl.tensor) -> tl.tensor:
    """Return the two bfloat16 in each uint32, along a new last axis."""
    low = pair.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    high = (pair >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return tl.join(low, high)
