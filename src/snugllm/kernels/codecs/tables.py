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
def look_up(words: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Return the codes of each word's even nibbles as the bytes of an int32, and those of its odd ones."""
    if compiles_to_ptx():
        ASSEMBLY: tl.constexpr = LAYOUT.codec.table.assembly
        even, odd = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [words], (tl.int32, tl.int32), is_pure=True, pack=1)
    else:
        even = tl.zeros_like(words)
        odd = tl.zeros_like(words)
        for byte in tl.static_range(4):
            even |= _look_up(words, 2 * byte, LAYOUT) << 8 * byte
            odd |= _look_up(words, 2 * byte + 1, LAYOUT) << 8 * byte
    return even, odd


@triton.jit
def _look_up(packed: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    nibble = packed.to(tl.uint32) >> 4 * PLACE
    zero = tl.zeros_like(nibble)
    lower = tl.where(nibble & 4 == 0, zero + LAYOUT.codec.table.first, zero + LAYOUT.codec.table.second)
    upper = tl.where(nibble & 4 == 0, zero + LAYOUT.codec.table.third, zero + LAYOUT.codec.table.fourth)
    return (tl.where(nibble & 8 == 0, lower, upper) >> (nibble & 3) * 8 & 255).to(tl.int32)
