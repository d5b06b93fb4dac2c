"""A matrix is a weight matrix as it sits in memory, whatever a checkpoint stored it as."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.spec.formats import WHOLE, PartName
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import ceil_div


@dataclass(frozen=True, repr=False)
class Layout:
    """A layout is one matrix's codec and sizes. Kernels take it as a constant."""

    kind: str  # the codec's key in `CODECS`
    rows: int
    columns: int
    scale_rows: int = 1  # rows that share a scale
    group: int = WHOLE  # columns that share a scale: a power of two

    def __repr__(self) -> str:
        """Return the name that launch keys know it by. Stored tiles are found by those keys."""
        name = f"{self.kind}_{self.rows}x{self.columns}"
        if "scales" not in self.tensors:
            return name
        group = self.group if self.groups > 1 else "all"
        return f"{name}_by_{self.scale_rows}x{group}"

    @property
    def cache_key(self) -> str:
        """Triton's cache of binaries knows a constant by this key.

        Triton hashes the source of the functions that a kernel names, but does not see those that it reaches through a
        constant. So the key covers the codec's functions, and all else of the codec that kernels read.
        """
        shapes = [spec.shape for spec in self.tensors.values()]
        return f"{self!r}-{shapes}-{self.codec.cache_key}"

    @property
    def codec(self) -> Codec:
        return CODECS[self.kind]

    @cached_property
    def tensors(self) -> Mapping[PartName, TensorSpec]:
        return self.codec.tensors(self)

    @cached_property
    def pitch(self) -> int:
        """A row of values has this many elements."""
        return self.tensors["values"].shape[1]

    @property
    def groups(self) -> int:
        """A row has this many scales."""
        return ceil_div(self.columns, self.group)

    @property
    def extras_group(self) -> int:
        """This many of a row's columns share one element of extras."""
        return self.codec.extras_group(self)

    @property
    def scale_pitch(self) -> int:
        """A group of columns has this many scales."""
        return ceil_div(self.rows, self.scale_rows)

    @cached_property
    def scales_size(self) -> int:
        """Each matrix of a stack has this many elements of scales."""
        return self._size("scales")

    @cached_property
    def extras_size(self) -> int:
        """Each matrix of a stack has this many elements of extras."""
        return self._size("extras")

    def _size(self, part: PartName) -> int:
        if part not in self.tensors:
            return 0
        return prod(self.tensors[part].shape)

    def flops_per_token(self, gpu: Gpu | None) -> float:
        """Return the arithmetic of one token's matmul, as the 16-bit FLOPs that take as long on this GPU."""
        flops = 2 * self.rows * self.pitch * self.codec.weights_per_element
        if gpu and gpu.fp8 and self.codec.suits_fp8_instructions:
            return flops / 2
        return flops


@dataclass(frozen=True)
class Matrix:
    """The layout's codec says what the tensors hold. In a stack of matrices, each has one more dimension in front."""

    layout: Layout
    values: Tensor
    scales: Tensor | None = None
    extras: Tensor | None = None  # only beside scales: zero points, say, or a second level of scales

    @classmethod
    def plain(cls, values: Tensor) -> "Matrix":
        rows, columns = values.shape[-2:]
        return cls(Layout("plain", rows=rows, columns=columns), values)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """These are the tensors that it has, in the order of its fields."""
        return tuple(part for part in (self.values, self.scales, self.extras) if part is not None)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __getitem__(self, index: int) -> "Matrix":
        """Return one matrix of a stack."""
        return Matrix(self.layout, *(part[index] for part in self.parts))

    def select(self, rows: Tensor) -> "Matrix":
        """Return a copy of some rows, as a matrix."""
        layout = self.layout
        scale_rows = rows // layout.scale_rows
        scales = None if self.scales is None else self.scales.index_select(1, scale_rows)
        extras = self.extras
        if extras is not None and layout.codec.codebook is None:
            extras = extras.index_select(1, scale_rows)
        return Matrix(replace(layout, rows=len(rows), scale_rows=1), self.values.index_select(0, rows), scales, extras)

    def decoded(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return a slice of the rows in float32."""
        return self.layout.codec.decode(self, range(self.layout.rows)[start:stop])

    def decoding_scratch(self, rows: int) -> int:
        """Return the bytes that `decoded` holds at once for this many rows, its result included."""
        return self.layout.codec.decoding_scratch(self.layout, rows)


@triton.jit
def entry_of(stack: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return where one matrix starts in one of a stack's tensors, which has SIZE elements for each."""
    return stack + slot.to(tl.int64) * SIZE
