"""Most of GGUF's types are small integer codes with a scale for each group. Here the codes lie in planes.

A codec here is some codes, which `PlanarCodec` decodes, with one of the four ways in which GGUF scales them, each of
which is a subclass in scalings.py.
"""

from abc import abstractmethod
from collections.abc import Mapping
from statistics import pstdev
from typing import TYPE_CHECKING, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.byte_codes import byte_levels
from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.nibbles import SMALL_UNIT, WORD_UNIT, field_factors, nibble_levels
from snugllm.kernels.codecs.planes import load_plane, unpack_plane
from snugllm.kernels.codecs.scales import grouped_scratch, load_factors, split_groups, spread
from snugllm.kernels.codecs.tables import Table, look_up
from snugllm.kernels.target import compiles_to_ptx
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix

SUPER_BLOCK = 256  # columns, in which K types share a second level of scales


class PlanarCodec(Codec):
    """A weight is its code times its group's scale, plus its group's offset."""

    word_unit = WORD_UNIT
    has_offsets = True

    is_symmetric: ClassVar[bool]
    """If this is true, the offset makes a weight 0 where its code is the `centre`."""

    scales_dtype: torch.dtype
    extras_dtype: torch.dtype | None = None

    def __init__(self, low_bits: int, high_bits: int = 0, *, table: Table | None = None) -> None:
        """With a table, a stored nibble stands for the code that it chooses there."""
        self.low_bits = low_bits
        self.high_bits = high_bits
        self.table = table
        self.decodes_cheaply = low_bits == 4 and not high_bits and not table
        self.weights_per_element = 8 / (low_bits + high_bits)
        self.codes = table.codes if table else range(2 ** (low_bits + high_bits))
        self.centre = 128 if table else len(self.codes) // 2

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        row_bytes = layout.columns * (self.low_bits + self.high_bits) // 8
        tensors: dict[PartName, TensorSpec] = {
            "values": TensorSpec((layout.rows, row_bytes), torch.uint8),
            "scales": TensorSpec((layout.groups, layout.rows), self.scales_dtype),
        }
        if self.extras_dtype:
            tensors["extras"] = TensorSpec((layout.columns // SUPER_BLOCK, layout.rows), self.extras_dtype)
        return tensors

    def extras_group(self, layout: "Layout") -> int:
        return SUPER_BLOCK

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        layout = matrix.layout
        values = matrix.values[rows.start : rows.stop]
        low_bytes = layout.columns * self.low_bits // 8
        codes = unpack_plane(values[:, :low_bytes], self.low_bits)
        if self.high_bits:
            codes |= unpack_plane(values[:, low_bytes:], self.high_bits) << self.low_bits
        if self.table:
            codes = codes.new_tensor(list(self.codes)).index_select(0, codes.flatten().int()).view_as(codes)
        weights = split_groups(codes, layout)
        self.scale(weights, *(part.T[rows.start : rows.stop, :, None] for part in matrix.parts[1:]))
        return weights.flatten(1)

    @abstractmethod
    def scale(self, codes: Tensor, *parts: Tensor) -> None:
        """Turn float32 codes of [rows, groups, group] into weights, given scales and extras as [rows, count, 1]."""

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return 2 * grouped_scratch(layout, rows)

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        else:
            self.fill_factors(part, tensor, scale=deviation / pstdev(self.codes), generator=generator)

    @abstractmethod
    def fill_factors(self, part: PartName, tensor: Tensor, *, scale: float, generator: torch.Generator) -> None:
        """Fill the scales or the extras, so that random codes have this scale and are centred."""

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
        """Codes are centred before they are scaled, so that rounding the scale and the offset costs little."""
        LOW: tl.constexpr = LAYOUT.codec.low_bits
        CENTRE: tl.constexpr = LAYOUT.codec.centre
        UNIT: tl.constexpr = SMALL_UNIT if compiles_to_ptx() and dtype == tl.bfloat16 else 1
        rows = values + row.to(tl.int64) * LAYOUT.pitch
        if LAYOUT.codec.decodes_cheaply:
            packed = load_columns(rows, tl.multiple_of(first // 2, BLOCK_K // 2), LAYOUT.pitch, BLOCK_K // 2)
            levels = nibble_levels(packed, dtype, UNIT)
        else:
            planes = tl.tuple([load_plane(rows, first, LOW, LAYOUT.columns, BLOCK_K)])
            if LAYOUT.codec.high_bits > 0:
                high_rows = rows + LAYOUT.columns * LOW // 8
                planes += (load_plane(high_rows, first, LAYOUT.codec.high_bits, LAYOUT.columns, BLOCK_K),)
            even, odd = _code_bytes(planes, LAYOUT)
            levels = byte_levels(even, odd, CENTRE, dtype, UNIT)

        scale, offset = load_factors(scales, extras, row, first, LAYOUT, BLOCK_K)
        weights = levels.to(dtype) * spread((scale * (1 / UNIT)).to(dtype), BLOCK_K)
        if not LAYOUT.codec.is_symmetric:
            weights += spread((offset + CENTRE * scale).to(dtype), BLOCK_K)
        return weights

    @staticmethod
    @triton.jit
    def decode_word(planes: tl.tuple, x: tl.tensor, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
        if LAYOUT.codec.table is None and LAYOUT.codec.low_bits + LAYOUT.codec.high_bits <= 4:
            factors = field_factors(_code_nibbles(planes), x, 4 * PLACE, 4)
        else:
            factors = field_factors(_code_bytes(planes, LAYOUT)[PLACE % 2], x, 8 * (PLACE // 2), 8)
        return factors


@triton.jit
def _code_nibbles(planes: tl.tuple) -> tl.tensor:
    """Put codes of up to 4 bits together, from words of nibbles."""
    words = planes[0]
    if len(planes) > 1:
        words |= planes[1] << 2
    return words


@triton.jit
def _code_bytes(planes: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    """Put any codes together as bytes: the even ones of each word, and the odd."""
    if LAYOUT.codec.table is not None:
        even, odd = look_up(planes[0], LAYOUT)
    elif LAYOUT.codec.low_bits < 4:
        even = _code_nibbles(planes) & 0x0F0F0F0F
        odd = _code_nibbles(planes) >> 4 & 0x0F0F0F0F
    else:
        even = planes[0] & 0x0F0F0F0F | planes[1] << 4 & 0x30303030
        odd = planes[0] >> 4 & 0x0F0F0F0F | planes[1] & 0x30303030
    return even, odd
