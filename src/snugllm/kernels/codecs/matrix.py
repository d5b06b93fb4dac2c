"""A weight matrix as it sits in memory, whatever a checkpoint stored it as, and how to decode it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import widen
from snugllm.spec.formats import WHOLE, Kind
from snugllm.spec.sizes import ceil_div, round_up


@dataclass(frozen=True, repr=False)
class Layout:
    """One matrix's sizes. Kernels take it as a constant."""

    kind: Kind
    rows: int
    columns: int
    scale_rows: int = 1  # rows that share a scale
    group: int = WHOLE  # columns that share a scale: a power of two

    def __repr__(self) -> str:
        scales = f"_by_{self.scale_rows}x{self.group if self.groups > 1 else 'all'}" if self.kind != "plain" else ""
        return f"{self.kind}_{self.rows}x{self.columns}{scales}"

    @property
    def pitch(self) -> int:
        """Elements in a row of values. int4 has two weights to a byte, the first low, and whole words to a row."""
        return round_up(self.columns, 8) // 2 if self.kind == "int4" else self.columns

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group)

    @property
    def scale_pitch(self) -> int:
        return ceil_div(self.rows, self.scale_rows)


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices has one more dimension in front. Scales go by group first, as kernels read them."""

    layout: Layout
    values: Tensor  # [rows, pitch]: the model's type, fp8, or uint8 for int4
    scales: Tensor | None = None  # [groups, scale_pitch]: float32 for fp8, and the model's type for int4
    zeros: Tensor | None = None  # like `scales`, uint8

    @classmethod
    def plain(cls, values: Tensor) -> "Matrix":
        return cls(Layout("plain", values.shape[-2], values.shape[-1]), values)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(part for part in (self.values, self.scales, self.zeros) if part is not None)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __getitem__(self, index: int) -> "Matrix":
        scales, zeros = (None if part is None else part[index] for part in (self.scales, self.zeros))
        return Matrix(self.layout, self.values[index], scales, zeros)

    def decoded(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Some rows, in float32."""
        layout, values = self.layout, self.values[start:stop]
        if self.scales is None:
            return values.float()
        if layout.kind == "int4":
            values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)[:, : layout.columns]
        rows, group = len(values), min(layout.group, layout.columns)
        weights = values.new_empty(rows, layout.groups, group, dtype=torch.float32)
        columns = weights.flatten(1)[:, : layout.columns]
        if layout.kind == "fp8":  # as `widen` does, which is faster than torch's own conversion
            values = values.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16)
        columns.copy_(values)
        own = torch.arange(start, start + rows, device=values.device) // layout.scale_rows
        scales = self.scales.T[own, :, None].float()
        if layout.kind == "int4":
            weights -= 8 if self.zeros is None else self.zeros.T[own, :, None].float()
        weights *= scales * 256 if layout.kind == "fp8" else scales
        return columns

    def decoding_scratch(self, rows: int) -> int:
        """What `decoded` holds at once, its result included."""
        layout = self.layout
        if layout.kind == "plain":
            return 4 * rows * layout.columns
        return rows * (6 * layout.groups * min(layout.group, layout.columns) + 16 * (layout.groups + 2))


@triton.jit
def entry_of(tensor: tl.tensor, index: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where one matrix of a stack has its scales, or its zeros."""
    return tensor + index.to(tl.int64) * (LAYOUT.groups * LAYOUT.scale_pitch)


@triton.jit
def _by_column(
    by_group: tl.tensor, row: tl.tensor, first: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The scale, or the zero, of each weight in a tile."""
    GROUPS: tl.constexpr = max(1, BLOCK_K // LAYOUT.group)
    group = first // LAYOUT.group + tl.arange(0, GROUPS)
    if LAYOUT.groups % GROUPS != 0:
        group = tl.minimum(group, LAYOUT.groups - 1)
    loaded = tl.load(by_group + group[None, :] * LAYOUT.scale_pitch + (row // LAYOUT.scale_rows)[:, None])
    return tl.broadcast_to(loaded[:, :, None], (row.shape[0], GROUPS, BLOCK_K // GROUPS)).reshape(row.shape[0], BLOCK_K)


@triton.jit
def load_columns(
    rows: tl.tensor, first: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ONCE: tl.constexpr = False
) -> tl.tensor:
    """A block of each row that `rows` points to, with zeros past `WIDTH`. Caches drop what is read ONCE first."""
    EVICTION: tl.constexpr = "evict_first" if ONCE else ""
    column = first + tl.arange(0, BLOCK)[None, :]
    if WIDTH % BLOCK == 0:
        return tl.load(rows[:, None] + column, eviction_policy=EVICTION)
    return tl.load(rows[:, None] + column, column < WIDTH, 0.0, eviction_policy=EVICTION)


@triton.jit
def _levels(packed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each byte's two nibbles, less 8, as 16-bit floats. Decoding is what bounds int4, so this converts nothing.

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
def decode_tile(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    first: int,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The weights of these rows, from the column `first`. Past the last column they are finite, and meaningless."""
    rows = values + row.to(tl.int64) * LAYOUT.pitch
    if LAYOUT.kind == "plain":
        tile = load_columns(rows, first, LAYOUT.pitch, BLOCK_K)
    elif LAYOUT.kind == "fp8":
        tile = widen(load_columns(rows, first, LAYOUT.pitch, BLOCK_K), tl.float32)
        tile = (tile * _by_column(scales, row, first, LAYOUT, BLOCK_K)).to(dtype)
    else:
        packed = load_columns(rows, tl.multiple_of(first // 2, BLOCK_K // 2), LAYOUT.pitch, BLOCK_K // 2)
        levels = _levels(packed, dtype).reshape(row.shape[0], BLOCK_K)
        if zeros is not None:
            levels -= (_by_column(zeros, row, first, LAYOUT, BLOCK_K).to(tl.float32) - 8).to(levels.dtype)
        tile = levels.to(dtype) * _by_column(scales, row, first, LAYOUT, BLOCK_K)
    return tile
