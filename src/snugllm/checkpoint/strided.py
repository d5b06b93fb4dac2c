"""A matrix may be stored transposed, or with its rows taking turns with another's. It reads as if it were not."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from snugllm.checkpoint.stored import StoredTensor


@dataclass(frozen=True)
class StridedMatrix(StoredTensor):
    """Its `size` is what `read` returns."""

    strides: tuple[int, int]  # in bytes

    def rows(self, rows: range) -> Self:
        return replace(super().rows(rows), offset=self.offset + rows.start * self.strides[0])

    def extents(self) -> list[StoredTensor]:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        span = last + self._item_bytes
        return [StoredTensor(self.shard, "U8", shape=(span,), offset=self.offset, size=span)]

    def read(self) -> np.ndarray:
        return self.read_columns(range(self.shape[1])).ravel()

    def read_columns(self, columns: range) -> np.ndarray:
        (extent,) = self.extents()
        return extent.read_strided(
            shape=(self.shape[0], len(columns)),
            strides=self.strides,
            start=columns.start * self.strides[1],
            item_bytes=self._item_bytes,
        )

    @property
    def _item_bytes(self) -> int:
        return self.size // math.prod(self.shape)


class Strand(NamedTuple):
    """The rows of some `matrices` take turns in one tensor. A strand is the one of them that has row `first` of it."""

    first: int
    matrices: int
    transposed: bool  # whether the tensor has those rows as its columns

    def within(self, stored: StoredTensor) -> StoredTensor:
        """Return the matrix. The tensor's dimensions after the first count as one."""
        shape = (stored.shape[0], math.prod(stored.shape[1:]))
        strides = (stored.size // shape[0], stored.size // math.prod(shape))
        order = -1 if self.transposed else 1
        height, width = shape[::order]
        down, across = strides[::order]
        return StridedMatrix(
            shard=stored.shard,
            dtype=stored.dtype,
            shape=(height // self.matrices, width),
            offset=stored.offset + self.first * down,
            size=stored.size // self.matrices,
            strides=(self.matrices * down, across),
        )
