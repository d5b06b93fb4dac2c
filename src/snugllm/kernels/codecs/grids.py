"""In GGUF's types of 1 to 3 bits, an index chooses a run of 8 or 4 weights from a grid, which is the codebook.

The values are GGUF's own blocks of 256 weights. A block's float16 scale is taken out of it, into the scales, which
leaves the rest aligned. An entry of the codebook is an int16 with a field for each weight, the first one lowest.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import gguf
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.scales import random_signs
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_BLOCK = tl.constexpr(256)
_SCALE_BYTES = 2
_DUMMY_BLOCKS = 256


class GridCodec(Codec):
    """A weight is its block's scale, times its run's step, times its level in the grid plus its run's shift."""

    read_runs: ClassVar[Any]
    """The Triton function `read_runs(blocks, run)` returns the index, the signs, the step and the shift of some runs.

    `blocks` points to each one's block, and `run` is its number there. A sign is a bit, with the first weight's lowest.
    """

    scale_bytes: ClassVar[int] = _SCALE_BYTES
    """This many bytes at the front of GGUF's block are left out."""

    def __init__(self, grid_type: Any) -> None:
        """`grid_type` is the `gguf` package's class for the type."""
        self._type = grid_type
        self.block_bytes = grid_type.type_size - self.scale_bytes
        self.weights_per_element = _BLOCK.value / self.block_bytes
        self.run = grid_type.grid_shape[1]

        # The levels are evenly spaced, but for the last.
        levels = grid_type.grid_map
        self.first_level = levels[0]
        self.level_step = levels[1] - levels[0]
        self.last_field = len(levels) - 1
        self.last_level = levels[-1]

    @cached_property
    def codebook(self) -> Tensor:
        self._type.init_grid()
        fields = np.searchsorted(self._type.grid_map, self._type.grid.reshape(-1, self.run))
        entries = (fields << np.arange(0, 16, 16 // self.run)).sum(axis=1)
        return torch.from_numpy(entries.astype(np.int16))[None]

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {
            "values": TensorSpec((layout.rows, layout.groups * self.block_bytes), torch.uint8),
            "scales": TensorSpec((layout.groups, layout.rows), torch.float16),
            "extras": TensorSpec((1, self._type.grid_shape[0]), torch.int16),
        }

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        assert matrix.scales is not None
        values = matrix.values[rows.start : rows.stop]
        scales = matrix.scales.T[rows.start : rows.stop]
        weights = self._decode_blocks(values.reshape(-1, self.block_bytes), scales.reshape(-1, 1))
        return weights.view(len(rows), -1).to(values.device)

    def _decode_blocks(self, values: Tensor, scales: Tensor) -> Tensor:
        """Put GGUF's blocks together again, and have the `gguf` package decode them."""
        scale_bytes = scales.flatten().contiguous().view(torch.uint8).view(-1, _SCALE_BYTES)
        blocks = torch.cat([scale_bytes, values], dim=1).cpu().numpy()
        return torch.from_numpy(self._type.dequantize(self.restore(blocks)))

    def restore(self, blocks: np.ndarray) -> np.ndarray:
        """Return GGUF's blocks, given each one's scale and then its values."""
        return blocks

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return 24 * rows * layout.columns

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        elif part == "scales":
            random_signs(tensor.fill_(deviation / self._random_deviation), generator)
        else:
            tensor.copy_(self.codebook)

    @cached_property
    def _random_deviation(self) -> float:
        """Random bytes under a scale of 1 give weights of this deviation."""
        values = np.random.default_rng(0).integers(256, size=(_DUMMY_BLOCKS, self.block_bytes), dtype=np.uint8)
        scales = torch.ones(_DUMMY_BLOCKS, 1, dtype=torch.float16, device="cpu")
        return float(self._decode_blocks(torch.from_numpy(values), scales).std())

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
        RUN: tl.constexpr = LAYOUT.codec.run
        column = first + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
        block = tl.minimum(column // _BLOCK, LAYOUT.groups - 1)
        blocks = values + row.to(tl.int64)[:, None] * LAYOUT.pitch + block * LAYOUT.codec.block_bytes
        index, signs, step, shift = LAYOUT.codec.read_runs(blocks, column % _BLOCK // RUN)
        scale = tl.load(scales + block * LAYOUT.rows + row[:, None]).to(tl.float32) * step

        place = tl.arange(0, RUN)[None, None, :]
        field = tl.load(extras + index).to(tl.int32)[:, :, None] >> place * (16 // RUN) & 2 ** (16 // RUN) - 1
        level = LAYOUT.codec.first_level + field * LAYOUT.codec.level_step
        level = tl.where(field == LAYOUT.codec.last_field, LAYOUT.codec.last_level, level)
        level = tl.where(signs[:, :, None] >> place & 1 == 0, level, -level)
        weights = (level.to(tl.float32) + shift[:, :, None]) * scale[:, :, None]
        return weights.reshape(row.shape[0], BLOCK_K).to(dtype)


class Iq1S(GridCodec):
    """A block has 32 low bytes of indices, and then 16 bits for each four runs: their high bits, a step and a shift."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        shared = _read(blocks, 32, run // 4, 16)
        index = _read(blocks, 0, run, 8) | (shared >> run % 4 * 3 & 7) << 8
        return index, tl.zeros_like(index), 1 + 2 * (shared >> 12 & 7), _shift(shared >> 15)


class Iq1M(GridCodec):
    """A block has 32 low bytes of indices, a nibble of high bits and shift for each, and 3-bit steps for pairs of runs.

    GGUF scatters the scale over the top nibbles of the steps' four words. Those stay, but the scales' copy counts.
    """

    scale_bytes = 0

    def restore(self, blocks: np.ndarray) -> np.ndarray:
        words = blocks.view(np.uint16)
        nibbles = words[:, :1] >> np.arange(0, 16, 4, dtype=np.uint16) & 15
        words[:, -4:] = words[:, -4:] & 0x0FFF | nibbles << 12
        return blocks[:, _SCALE_BYTES:]

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        nibble = _read(blocks, 32, run, 4)
        index = _read(blocks, 0, run, 8) | (nibble & 7) << 8
        step = _read(blocks, 48, run // 8, 16) >> run // 2 % 4 * 3 & 7
        return index, tl.zeros_like(index), 1 + 2 * step, _shift(nibble >> 3)


class Iq2Xxs(GridCodec):
    """Each four runs have their four indices, and then a word of their signs and their step."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run // 4 * 8 + run % 4, 8)
        shared = _read(blocks, 0, run // 4 * 2 + 1, 32)
        return index, _with_parity(shared >> run % 4 * 7), (0.5 + (shared >> 28 & 15)) * 0.25, _no_shift(index)


class Iq2Xs(GridCodec):
    """A block has 16 bits of index and signs for each run, and then a nibble of step for each two."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        own = _read(blocks, 0, run, 16)
        return own & 511, _with_parity(own >> 9), (0.5 + _read(blocks, 64, run // 2, 4)) * 0.25, _no_shift(own)


class Iq2S(GridCodec):
    """A block has the low bytes of its indices, their signs, their 2 high bits, and a nibble of step for each two."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run, 8) | _read(blocks, 64, run, 2) << 8
        return index, _read(blocks, 32, run, 8), (0.5 + _read(blocks, 72, run // 2, 4)) * 0.25, _no_shift(index)


class Iq3Xxs(GridCodec):
    """A block has its 64 indices, and then a word of signs and step for each eight runs."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run, 8)
        shared = _read(blocks, 64, run // 8, 32)
        signs = _with_parity(shared >> run // 2 % 4 * 7) >> run % 2 * 4
        return index, signs, (0.5 + (shared >> 28 & 15)) * 0.5, _no_shift(index)


class Iq3S(GridCodec):
    """A block has the low bytes of its indices, their high bits, their signs, and a nibble of step for each eight."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run, 8) | _read(blocks, 64, run, 1) << 8
        return index, _read(blocks, 72, run, 4), 1 + 2 * _read(blocks, 104, run // 8, 4), _no_shift(index)


@triton.jit
def _read(blocks: tl.tensor, START: tl.constexpr, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return fields of BITS bits as int32, by their `index` in the array that starts at the byte START of a block."""
    if BITS < 8:
        field = tl.load(blocks + START + index * BITS // 8).to(tl.int32) >> index * BITS % 8 & 2**BITS - 1
    else:
        TYPE: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.int32
        field = tl.load((blocks + START).to(tl.pointer_type(TYPE)) + index).to(tl.int32)
    return field


@triton.jit
def _with_parity(signs: tl.tensor) -> tl.tensor:
    """Return the lowest seven signs, and an eighth that makes an even number of them negative."""
    signs &= 127
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return signs | (parity & 1) << 7


@triton.jit
def _shift(is_down: tl.tensor) -> tl.tensor:
    return tl.where(is_down == 0, 0.125, -0.125)


@triton.jit
def _no_shift(like: tl.tensor) -> tl.tensor:
    return tl.zeros(like.shape, tl.float32)


GRID_CODECS: dict[str, GridCodec] = {
    "iq1_s": Iq1S(gguf.quants.IQ1_S),
    "iq1_m": Iq1M(gguf.quants.IQ1_M),
    "iq2_xxs": Iq2Xxs(gguf.quants.IQ2_XXS),
    "iq2_xs": Iq2Xs(gguf.quants.IQ2_XS),
    "iq2_s": Iq2S(gguf.quants.IQ2_S),
    "iq3_xxs": Iq3Xxs(gguf.quants.IQ3_XXS),
    "iq3_s": Iq3S(gguf.quants.IQ3_S),
}
