"""In GGUF's IQ types a nibble chooses among 16 levels. These functions look them up, as bytes 128 above them."""

from collections.abc import Iterable

import triton
import triton.language as tl

from snugllm.kernels.target import compiles_to_ptx


class Table:
    """A codec that has one calls it `table`, which is where kernels find it."""

    def __init__(self, levels: Iterable[int]) -> None:
        self.codes = bytes(level + 128 for level in levels).ljust(16, b"\x80")
        quarters = (int.from_bytes(self.codes[first : first + 4], "little") for first in range(0, 16, 4))
        self.first, self.second, self.third, self.fourth = quarters

        # A permutation looks four nibbles up among eight bytes. So both halves are asked, and a third one chooses.
        self.assembly = f"""{{
            .reg .b32 places, halves, lower, upper, front, back;
            and.b32 places, $2, 0x77777777;
            shr.b32 halves, $2, 1;
            and.b32 halves, halves, 0x44444444;
            or.b32 halves, halves, 0x32103210;
            prmt.b32 lower, {self.first}, {self.second}, places;
            prmt.b32 upper, {self.third}, {self.fourth}, places;
            prmt.b32 front, lower, upper, halves;
            shr.b32 places, places, 16;
            shr.b32 halves, halves, 16;
            prmt.b32 lower, {self.first}, {self.second}, places;
            prmt.b32 upper, {self.third}, {self.fourth}, places;
            prmt.b32 back, lower, upper, halves;
            prmt.b32 $0, front, back, 0x6420;
            prmt.b32 $1, front, back, 0x7531;
        }}"""

    @property
    def cache_key(self) -> str:
        return self.assembly


@triton.jit
def look_up_bytes(packed: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Return the codes of the bytes' low nibbles, and those of their high ones, as uint8."""
    if compiles_to_ptx():
        ASSEMBLY: tl.constexpr = LAYOUT.codec.table.assembly
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [packed], (tl.uint8, tl.uint8), True, pack=4)
    else:
        low = _look_up(packed, 0, LAYOUT).to(tl.uint8)
        high = _look_up(packed, 1, LAYOUT).to(tl.uint8)
    return low, high


@triton.jit
def look_up_word(words: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return int32 whose byte PLACE // 2 is the code of each word's PLACE-th nibble."""
    if compiles_to_ptx():
        ASSEMBLY: tl.constexpr = LAYOUT.codec.table.assembly
        codes = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [words], (tl.int32, tl.int32), True, pack=1)[PLACE % 2]
    else:
        codes = _look_up(words, PLACE, LAYOUT).to(tl.int32) << 8 * (PLACE // 2)
    return codes


@triton.jit
def _look_up(packed: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    nibble = packed.to(tl.uint32) >> 4 * PLACE
    zero = tl.zeros_like(nibble)
    lower = tl.where(nibble & 4 == 0, zero + LAYOUT.codec.table.first, zero + LAYOUT.codec.table.second)
    upper = tl.where(nibble & 4 == 0, zero + LAYOUT.codec.table.third, zero + LAYOUT.codec.table.fourth)
    return tl.where(nibble & 8 == 0, lower, upper) >> (nibble & 3) * 8 & 255
