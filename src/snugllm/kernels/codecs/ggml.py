"""This takes GGUF's blocks apart, into the tensors of their codecs. Every weight keeps its exact value.

A block mixes scales with codes, in an order that suits one width of vector. Its parts are described here by the bytes
that they take.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import gguf
import torch
from torch import Tensor

from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.grids import GRID_CODECS
from snugllm.kernels.codecs.nibbles import join_nibbles
from snugllm.kernels.codecs.planes import pack_plane
from snugllm.spec.formats import PartName

Reader: TypeAlias = Callable[[Tensor], Tensor]
"""A reader takes uint8 of [rows, blocks, the bytes of a block], and returns one part of them as [rows, elements]."""


def unpack(kind: str, part: PartName, blocks: Tensor) -> Tensor:
    """Return one part of some rows, given their blocks as uint8 of [rows, bytes]. Scales and extras go by group first.

    It holds at most 16 bytes for each one that it is given.
    """
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]]
    unpacked = _READERS[kind][part](blocks.unflatten(1, (-1, block_bytes)))
    return unpacked if part == "values" else unpacked.T


def _numbers(start: int, stop: int, dtype: torch.dtype = torch.uint8) -> Reader:
    """These bytes of each block are numbers of this type."""
    return lambda blocks: blocks[..., start:stop].flatten().clone().view(dtype).view(len(blocks), -1)


def _fields(start: int, stop: int, *, bits: int, run: int) -> Reader:
    """These bytes of each block hold fields. Those in the lowest bits of a run of bytes come first, then the next."""

    def read(blocks: Tensor) -> Tensor:
        word = torch.int32 if run % 4 == 0 else torch.uint8  # Whole words take fewer operations.
        runs = _numbers(start, stop, word)(blocks).unflatten(1, (-1, run // word.itemsize))
        mask = int.from_bytes(bytes([2**bits - 1] * word.itemsize))
        layers = [runs >> shift & mask for shift in range(0, 8, bits)]
        return torch.stack(layers, dim=2).flatten(1).view(torch.uint8)

    return read


def _plane(start: int, stop: int, *, bits: int, run: int) -> Reader:
    """These `_fields` become a plane."""
    read = _fields(start, stop, bits=bits, run=run)
    return lambda blocks: pack_plane(read(blocks), bits)


def _planes(low: Reader, high: Reader) -> Reader:
    return lambda blocks: torch.cat([low(blocks), high(blocks)], dim=1)


def _steps(*, low: Reader, high: Reader) -> Reader:
    """Signed steps of 6 bits are stored 32 higher, as 4 low bits and 2 high ones."""
    return lambda blocks: (low(blocks) | high(blocks) << 4).view(torch.int8) - 32


def _steps_and_minimums(blocks: Tensor) -> Tensor:
    """Twelve bytes hold eight steps and eight minimums of 6 bits.

    The first four of each have a byte. The rest have a nibble of the last four bytes, and the top bits of those before.
    """
    steps, minimums, nibbles = blocks[..., 4:16].split(4, dim=2)
    all_steps = torch.cat([steps & 63, nibbles & 15 | steps >> 6 << 4], dim=2)
    all_minimums = torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], dim=2)
    return (all_steps.short() | all_minimums.short() << 8).flatten(1)


def _fp4_values(blocks: Tensor) -> Tensor:
    return CODECS["mxfp4"].pack(join_nibbles(_fields(1, 17, bits=4, run=16)(blocks)))


def _scattered_scales(blocks: Tensor) -> Tensor:
    """IQ1_M has its float16 in the top nibbles of its last four 16-bit words."""
    return join_nibbles(blocks[..., 49::2].flatten(1) >> 4).flatten().view(torch.float16).view(len(blocks), -1)


_half = partial(_numbers, dtype=torch.float16)
_two_halves = partial(_numbers, dtype=torch.int32)

_READERS: dict[str, Mapping[PartName, Reader]] = {
    "mxfp4": {"scales": _numbers(0, 1), "values": _fp4_values},
    "q4_0": {"scales": _half(0, 2), "values": _plane(2, 18, bits=4, run=16)},
    "q4_1": {"scales": _two_halves(0, 4), "values": _plane(4, 20, bits=4, run=16)},
    "q5_0": {"scales": _half(0, 2), "values": _planes(_plane(6, 22, bits=4, run=16), _plane(2, 6, bits=1, run=1))},
    "q5_1": {
        "scales": _two_halves(0, 4),
        "values": _planes(_plane(8, 24, bits=4, run=16), _plane(4, 8, bits=1, run=1)),
    },
    "q8_0": {"scales": _half(0, 2), "values": _numbers(2, 34)},
    "q2_k": {"scales": _numbers(0, 16), "values": _plane(16, 80, bits=2, run=32), "extras": _two_halves(80, 84)},
    "q3_k": {
        "values": _planes(_plane(32, 96, bits=2, run=32), _plane(0, 32, bits=1, run=32)),
        "scales": _steps(low=_fields(96, 104, bits=4, run=8), high=_fields(104, 108, bits=2, run=4)),
        "extras": _half(108, 110),
    },
    "q4_k": {"extras": _two_halves(0, 4), "scales": _steps_and_minimums, "values": _plane(16, 144, bits=4, run=32)},
    "q5_k": {
        "extras": _two_halves(0, 4),
        "scales": _steps_and_minimums,
        "values": _planes(_plane(48, 176, bits=4, run=32), _plane(16, 48, bits=1, run=32)),
    },
    "q6_k": {
        "values": _planes(_plane(0, 128, bits=4, run=64), _plane(128, 192, bits=2, run=32)),
        "scales": _numbers(192, 208, torch.int8),
        "extras": _half(208, 210),
    },
    "iq4_nl": {"scales": _half(0, 2), "values": _plane(2, 18, bits=4, run=16)},
    "iq4_xs": {
        "extras": _half(0, 2),
        "scales": _steps(low=_fields(4, 8, bits=4, run=1), high=_fields(2, 4, bits=2, run=1)),
        "values": _plane(8, 136, bits=4, run=16),
    },
    **{
        kind: {"scales": _half(0, 2), "values": _numbers(2, 2 + codec.block_bytes)}
        for kind, codec in GRID_CODECS.items()
    },
    "iq1_m": {"scales": _scattered_scales, "values": _numbers(0, 56)},
}
