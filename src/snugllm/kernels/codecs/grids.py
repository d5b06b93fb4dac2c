"""In GGUF's types of 1 to 3 bits, an index chooses a run of 8 or 4 weights from a grid, which is the codebook.

The values are GGUF's own blocks of 256 weights. A block's float16 scale is taken out of it, into the scales, which
leaves the rest aligned. Kernels turn each 8 weights, which are a *run*, into a word of nibbles: three bits for the
level in the grid, and one for the sign. An entry of the codebook is an int16 with the levels of 4 weights in its
nibbles, or with those of 8, the last four in the upper halves of the nibbles.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import gguf
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.byte_codes import byte_level, byte_levels
from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.nibbles import SMALL_UNIT
from snugllm.kernels.codecs.scales import random_signs, spread
from snugllm.kernels.codecs.tables import Table, look_up
from snugllm.kernels.target import compiles_to_ptx
from snugllm.kernels.tuples import side_by_side
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

_BLOCK = tl.constexpr(256)
_SCALE_BYTES = 2
_DUMMY_BLOCKS = 256


class GridCodec(Codec):
    """A weight is its block's scale, times its run's step, times the level that its nibble has in the table."""

    decodes_cheaply = False

    read_runs: ClassVar[Any]
    """The Triton function `read_runs(blocks, codebook, run)` returns the words of some runs, and their float32 steps.

    `blocks` points to each one's block, and `run` is its number there.
    """

    scale_bytes: ClassVar[int] = _SCALE_BYTES
    """This many bytes at the front of GGUF's block are left out."""

    def __init__(self, grid_type: Any) -> None:
        """`grid_type` is the `gguf` package's class for the type."""
        self._type = grid_type
        self.block_bytes = grid_type.type_size - self.scale_bytes
        self.weights_per_element = _BLOCK.value / self.block_bytes
        self.table = Table(self.levels(grid_type.grid_map))

    def levels(self, grid_levels: Sequence[int]) -> list[int]:
        """Return what each nibble stands for."""
        padded = [*grid_levels, *[0] * (8 - len(grid_levels))]
        return padded + [-level for level in padded]

    @cached_property
    def ranks(self) -> Tensor:
        """This is the grid, as [entries, weights], with each level given by its rank among the type's levels."""
        self._type.init_grid()
        return torch.from_numpy(np.searchsorted(self._type.grid_map, self._type.grid.reshape(self._type.grid_shape)))

    @cached_property
    def codebook(self) -> Tensor:
        shifts = self.ranks.new_tensor([0, 4, 8, 12, 2, 6, 10, 14])[: self.ranks.shape[1]]
        return (self.ranks << shifts).sum(dim=1).to(torch.int16)[None]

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
        column = tl.minimum(first + tl.arange(0, BLOCK_K // 8)[None, :] * 8, LAYOUT.columns - 8)
        rows = values + row.to(tl.int64)[:, None] * LAYOUT.pitch
        words, steps = _read_columns(rows, extras, column, LAYOUT)
        factors = steps * tl.load(scales + column // _BLOCK * LAYOUT.rows + row[:, None]).to(tl.float32)
        UNIT: tl.constexpr = SMALL_UNIT if compiles_to_ptx() and dtype == tl.bfloat16 else 1
        even, odd = look_up(words, LAYOUT)
        return byte_levels(even, odd, 128, dtype, UNIT) * spread((factors * (1 / UNIT)).to(dtype), BLOCK_K)

    @staticmethod
    @triton.jit
    def load_words(rows: tl.tensor, extras: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        """Return the words and their steps. Each run is read by itself, which keeps a lane's in one thread."""
        words = tl.tuple([])
        steps = tl.tuple([])
        for run in tl.static_range(4):
            word, step = _read_columns(rows, extras, column // 32 * 32 + 8 * run, LAYOUT)
            words += (word[:, None],)
            steps += (step[:, None],)
        return side_by_side(words), side_by_side(steps)

    @staticmethod
    @triton.jit
    def decode_word(planes: tl.tuple, x: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
        return byte_level(look_up(planes[0], LAYOUT)[PLACE % 2], PLACE // 2, 128) * planes[1], x

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        return scales.to(tl.float32), 0.0


class ShiftedGridCodec(GridCodec):
    """A 1-bit type has no signs. All of a run's levels move up by an eighth, or else down, so they count in eighths."""

    def levels(self, grid_levels: Sequence[int]) -> list[int]:
        padded = [*grid_levels, *[0] * (8 - len(grid_levels))]
        return [8 * level + shift for shift in (1, -1) for level in padded]


class Iq1S(ShiftedGridCodec):
    """A block has 32 low bytes of indices, and then 16 bits for each four runs: their high bits, a step and a shift."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        shared = _read(blocks, 32, run // 4, 16)
        index = _read(blocks, 0, run, 8) | (shared >> run % 4 * 3 & 7) << 8
        return _eight(codebook, index) | (shared >> 15) * 0x11111111 << 3, (0.5 + (shared >> 12 & 7)) * 0.25


class Iq1M(ShiftedGridCodec):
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
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        nibble = _read(blocks, 32, run, 4)
        index = _read(blocks, 0, run, 8) | (nibble & 7) << 8
        step = _read(blocks, 48, run // 8, 16) >> run // 2 % 4 * 3 & 7
        return _eight(codebook, index) | (nibble >> 3) * 0x11111111 << 3, (0.5 + step) * 0.25


class Iq2Xxs(GridCodec):
    """Each four runs have their four indices, and then a word of their signs and their step."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run // 4 * 8 + run % 4, 8)
        shared = _read(blocks, 0, run // 4 * 2 + 1, 32)
        return _eight(codebook, index) | _seven_signs(shared >> run % 4 * 7), (0.5 + (shared >> 28 & 15)) * 0.25


class Iq2Xs(GridCodec):
    """A block has 16 bits of index and signs for each run, and then a nibble of step for each two."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        own = _read(blocks, 0, run, 16)
        return _eight(codebook, own & 511) | _seven_signs(own >> 9), (0.5 + _read(blocks, 64, run // 2, 4)) * 0.25


class Iq2S(GridCodec):
    """A block has the low bytes of its indices, their signs, their 2 high bits, and a nibble of step for each two."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        index = _read(blocks, 0, run, 8) | _read(blocks, 64, run, 2) << 8
        words = _eight(codebook, index) | _signs(_read(blocks, 32, run, 8))
        return words, (0.5 + _read(blocks, 72, run // 2, 4)) * 0.25


class Iq3Xxs(GridCodec):
    """A block has two indices for each run, and then a word of signs and step for each four."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        indices = _read(blocks, 0, run, 16)
        shared = _read(blocks, 64, run // 4, 32)
        words = _two_fours(codebook, indices & 255, indices >> 8) | _seven_signs(shared >> run % 4 * 7)
        return words, (0.5 + (shared >> 28 & 15)) * 0.5


class Iq3S(GridCodec):
    """A block has the low bytes of two indices a run, their high bits, the signs, and a step for each four runs."""

    @staticmethod
    @triton.jit
    def read_runs(blocks: tl.tensor, codebook: tl.tensor, run: tl.tensor) -> tl.tuple:
        low = _read(blocks, 0, run, 16)
        high = _read(blocks, 64, run, 2)
        levels = _two_fours(codebook, low & 255 | (high & 1) << 8, low >> 8 | (high & 2) << 7)
        return levels | _signs(_read(blocks, 72, run, 8)), 1.0 + 2 * _read(blocks, 104, run // 4, 4)


@triton.jit
def _read_columns(rows: tl.tensor, codebook: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Return the word and the step of the run at each column."""
    blocks = rows + column // _BLOCK * LAYOUT.codec.block_bytes
    return LAYOUT.codec.read_runs(blocks, codebook, column >> 3 & 31)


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
def _eight(codebook: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the nibbles of an entry of 8 weights."""
    entry = tl.load(codebook + index).to(tl.int32) & 0xFFFF
    return entry & 0x3333 | entry << 14 & 0x33330000


@triton.jit
def _two_fours(codebook: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Return the nibbles of two entries of 4 weights."""
    return tl.load(codebook + first).to(tl.int32) | tl.load(codebook + second).to(tl.int32) << 16


@triton.jit
def _signs(byte: tl.tensor) -> tl.tensor:
    """Move each bit of a byte to the top of a nibble."""
    spread = (byte | byte << 12) & 0x000F000F
    spread = (spread | spread << 6) & 0x03030303
    return ((spread | spread << 3) & 0x11111111) << 3


@triton.jit
def _seven_signs(bits: tl.tensor) -> tl.tensor:
    """Do the same for the lowest seven bits, with an eighth that makes their number even.

    The multiplication adds up all the nibbles in the highest one, where only the lowest bit of their count remains.
    """
    signs = _signs(bits & 127)
    return signs | (signs >> 3) * 0x11111111 >> 28 << 31


GRID_CODECS: dict[str, GridCodec] = {
    "iq1_s": Iq1S(gguf.quants.IQ1_S),
    "iq1_m": Iq1M(gguf.quants.IQ1_M),
    "iq2_xxs": Iq2Xxs(gguf.quants.IQ2_XXS),
    "iq2_xs": Iq2Xs(gguf.quants.IQ2_XS),
    "iq2_s": Iq2S(gguf.quants.IQ2_S),
    "iq3_xxs": Iq3Xxs(gguf.quants.IQ3_XXS),
    "iq3_s": Iq3S(gguf.quants.IQ3_S),
}
