"""The nibbles of IQ4_NL and IQ4_XS choose among 16 levels. These functions look them up, as bytes 128 above them."""

import gguf
import triton
import triton.language as tl

from snugllm.kernels.codecs.nibbles import field_factors
from snugllm.kernels.target import compiles_to_ptx

LEVELS = tuple(level + 128 for level in gguf.quants.IQ4_NL.kvalues)

_QUARTERS = [int.from_bytes(bytes(LEVELS[first : first + 4]), "little") for first in range(0, 16, 4)]
_FIRST, _SECOND, _THIRD, _FOURTH = (tl.constexpr(quarter) for quarter in _QUARTERS)

# A permutation looks four nibbles up among eight bytes. So each half of the table is asked, and a third one chooses.
_LOOK_UP = tl.constexpr(f"""{{
    .reg .b32 places, halves, lower, upper, front, back;
    and.b32 places, $2, 0x77777777;
    shr.b32 halves, $2, 1;
    and.b32 halves, halves, 0x44444444;
    or.b32 halves, halves, 0x32103210;
    prmt.b32 lower, {_QUARTERS[0]}, {_QUARTERS[1]}, places;
    prmt.b32 upper, {_QUARTERS[2]}, {_QUARTERS[3]}, places;
    prmt.b32 front, lower, upper, halves;
    shr.b32 places, places, 16;
    shr.b32 halves, halves, 16;
    prmt.b32 lower, {_QUARTERS[0]}, {_QUARTERS[1]}, places;
    prmt.b32 upper, {_QUARTERS[2]}, {_QUARTERS[3]}, places;
    prmt.b32 back, lower, upper, halves;
    prmt.b32 $0, front, back, 0x6420;
    prmt.b32 $1, front, back, 0x7531;
}}""")


@triton.jit
def look_up_tile(packed: tl.tensor) -> tl.tensor:
    """Return the level of each nibble of [rows, bytes]."""
    if compiles_to_ptx():
        even, odd = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r", [packed], (tl.uint8, tl.uint8), is_pure=True, pack=4)
    else:
        even = _look_up(packed.to(tl.uint32))
        odd = _look_up(packed.to(tl.uint32) >> 4)
    return tl.join(even, odd).reshape(packed.shape[0], 2 * packed.shape[1])


@triton.jit
def look_up_word(words: tl.tensor, x: tl.tensor, PLACE: tl.constexpr) -> tl.tuple:
    """Return the factors that `decode_word` does."""
    if compiles_to_ptx():
        levels = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r", [words], (tl.int32, tl.int32), is_pure=True, pack=1)
        factors = field_factors(levels[PLACE % 2], x, 8 * (PLACE // 2), 8)
    else:
        factors = field_factors(_look_up(words.to(tl.uint32) >> 4 * PLACE), x, 0, 8)
    return factors


@triton.jit
def _look_up(code: tl.tensor) -> tl.tensor:
    """Return the level of the lowest nibble of each uint32."""
    zero = tl.zeros_like(code)
    lower = tl.where(code & 4 == 0, zero + _FIRST, zero + _SECOND)
    upper = tl.where(code & 4 == 0, zero + _THIRD, zero + _FOURTH)
    return tl.where(code & 8 == 0, lower, upper) >> (code & 3) * 8 & 255
