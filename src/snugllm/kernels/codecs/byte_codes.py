"""Codes that are not plain nibbles become bytes: each 8 make a word of the even columns, and one of the odd."""

import triton
import triton.language as tl

from snugllm.kernels.codecs.nibbles import SMALL_UNIT, split_halves

# Each half of a result gets one byte. Read as bfloat16, that is subnormal or next to it, and so in proportion to its
# bits. A multiply-add scales it by 2**127, which leaves a 64th of the code, and takes the centre off.
_SMALL_LEVELS = tl.constexpr("""{
    .reg .b32 front, back, factors, offsets;
    prmt.b32 front, $4, $5, 0x5410;
    prmt.b32 back, $4, $5, 0x7632;
    mov.b32 factors, 0x7F007F00;
    mov.b32 offsets, {$6, $6};
    prmt.b32 $0, front, 0, 0x4240;
    prmt.b32 $1, front, 0, 0x4341;
    prmt.b32 $2, back, 0, 0x4240;
    prmt.b32 $3, back, 0, 0x4341;
    fma.rn.bf16x2 $0, $0, factors, offsets;
    fma.rn.bf16x2 $1, $1, factors, offsets;
    fma.rn.bf16x2 $2, $2, factors, offsets;
    fma.rn.bf16x2 $3, $3, factors, offsets;
}""")
_FOUR_WORDS = tl.constexpr((tl.uint32,) * 4)


@triton.jit
def byte_levels(
    even: tl.tensor, odd: tl.tensor, CENTRE: tl.constexpr, dtype: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Return the codes in int32 of [rows, words], less CENTRE, as `dtype` times UNIT, as `nibble_levels` does."""
    if UNIT == 1:
        first = tl.join(byte_level(even, 0, CENTRE), byte_level(odd, 0, CENTRE))
        second = tl.join(byte_level(even, 1, CENTRE), byte_level(odd, 1, CENTRE))
        third = tl.join(byte_level(even, 2, CENTRE), byte_level(odd, 2, CENTRE))
        fourth = tl.join(byte_level(even, 3, CENTRE), byte_level(odd, 3, CENTRE))
        levels = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 1, 3, 4, 2)
    else:
        operands = [even, odd, tl.full((), -CENTRE * SMALL_UNIT, tl.bfloat16)]
        pairs = tl.inline_asm_elementwise(
            _SMALL_LEVELS, "=r,=r,=r,=r,r,r,h", operands, _FOUR_WORDS, is_pure=True, pack=1
        )
        levels = split_halves(tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])))
    return levels.reshape(even.shape[0], 8 * even.shape[1]).to(dtype)


@triton.jit
def byte_level(words: tl.tensor, BYTE: tl.constexpr, CENTRE: tl.constexpr) -> tl.tensor:
    """Return one byte of each word, less CENTRE. At 2**23, the mantissa of a float32 counts in ones."""
    return (words >> 8 * BYTE & 255 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + CENTRE)
