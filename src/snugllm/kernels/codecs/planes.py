"""Codes of 2 to 6 bits lie in planes: a row holds the low bits of all its codes, and then any high bits.

A plane has 4, 2 or 1 bits of each code. A *chunk* is 32 columns. In a plane of 4 bits it is four words of 8 nibbles,
in order. A narrower plane lays those words over each other, each moved up to the next free bits of every nibble: two
words become one in a plane of 2 bits, and all four in a plane of 1. So a shift and a mask give nibbles back on any
processor, whatever the width of its vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.nibbles import join_nibbles, split_nibbles
from snugllm.kernels.codecs.scales import spread


def pack_plane(fields: Tensor, bits: int) -> Tensor:
    """Turn uint8 of [rows, columns], each of which has this many bits, into the bytes of a plane."""
    words = join_nibbles(fields).view(torch.int32).unflatten(1, (-1, 4 // bits))
    plane: Tensor = words[..., 0]
    for layer in range(1, 4 // bits):
        plane = plane | words[..., layer] << layer * bits
    return plane.flatten().view(torch.uint8).view(len(fields), -1)


def unpack_plane(plane: Tensor, bits: int) -> Tensor:
    """Undo `pack_plane`."""
    words = plane.unflatten(1, (-1, 4))
    mask = 0x11 * (2**bits - 1)
    layers = [words >> shift & mask for shift in range(0, 4, bits)]
    return split_nibbles(torch.stack(layers, dim=2).flatten(1))


@triton.jit
def load_plane(
    rows: tl.tensor, first: int, BITS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load a tile of the plane that `rows` point to, as words of 8 nibbles."""
    WORDS: tl.constexpr = BLOCK_K * BITS // 32
    start = tl.multiple_of(first * BITS // 32, WORDS)
    words = load_columns(rows.to(tl.pointer_type(tl.int32)), start, COLUMNS * BITS // 32, WORDS)
    if BITS < 4:
        shifts = tl.arange(0, BLOCK_K // 8)[None, :] * BITS % 4
        words = spread(words, BLOCK_K // 8) >> shifts & 0x11111111 * (2**BITS - 1)
    return words


@triton.jit
def nibble_words(chunks: tl.tensor) -> tl.tensor:
    """Turn each lane's chunk of a plane, as [lanes, bits], into its four words of nibbles."""
    BITS: tl.constexpr = chunks.shape[1]
    if BITS == 1:
        chunks = tl.join(chunks, chunks >> 2).reshape(chunks.shape[0], 2)
    if BITS < 4:
        chunks = tl.join(chunks, chunks >> BITS).reshape(chunks.shape[0], 4) & 0x11111111 * (2**BITS - 1)
    return chunks
