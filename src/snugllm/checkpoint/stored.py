"""A stored tensor is a place in a checkpoint's files, whose bytes are read only when they are asked for."""

import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from snugllm.spec.errors import as_bad_input
from snugllm.spec.sizes import MIB

_COMPARED_AT_ONCE = 4 * MIB


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A stored tensor says where in a shard some bytes lie, and what they are. It holds none of them."""

    shard: Path
    dtype: str  # the file format's name for it, as in BF16 or Q4_K
    shape: tuple[int, ...]  # in weights, even where blocks hold them
    offset: int  # in the shard, in bytes
    size: int  # in bytes

    def rows(self, rows: range) -> Self:
        """Return a slice along the first dimension. safetensors' own slices would read the whole tensor."""
        row_bytes = self.size // self.shape[0]
        return replace(
            self,
            shape=(len(rows), *self.shape[1:]),
            offset=self.offset + rows.start * row_bytes,
            size=len(rows) * row_bytes,
        )

    def entry(self, index: int) -> Self:
        """Return one entry of the first dimension, such as one expert of a stack."""
        return replace(self.rows(range(index, index + 1)), shape=self.shape[1:])

    def read(self) -> np.ndarray:
        """Read the bytes into memory of their own. A mapped file would count against the process as a second copy."""
        with as_bad_input(f"Cannot read {self.shard}", OSError):
            raw = np.fromfile(self.shard, np.uint8, self.size, offset=self.offset)
            if len(raw) != self.size:
                raise OSError("it has been cut short since it was checked")
        return raw

    def extents(self) -> list["StoredTensor"]:
        """Return the runs of the files that hold it, as they are stored."""
        return [self]

    def equals(self, other: "StoredTensor") -> bool:
        """Compare two tensors byte for byte, a piece at a time, and only as far as their first difference."""
        if self.dtype != other.dtype or self.shape != other.shape:
            return False
        starts = range(0, self.size, _COMPARED_AT_ONCE)
        return all(np.array_equal(self._read_piece(start), other._read_piece(start)) for start in starts)

    def _read_piece(self, start: int) -> np.ndarray:
        size = min(_COMPARED_AT_ONCE, self.size - start)
        return replace(self, offset=self.offset + start, size=size).read()

    def read_columns(self, columns: range) -> np.ndarray:
        """Read the bytes of some columns of a matrix, as [rows, bytes]. They must be whole blocks, if it has any."""
        height, width = self.shape
        if len(columns) == width:
            return self.read().reshape(height, -1)
        row_bytes = self.size // height
        return self.read_strided(
            shape=(height, row_bytes * len(columns) // width),
            strides=(row_bytes, 1),
            start=row_bytes * columns.start // width,
        )

    def read_strided(
        self, *, shape: tuple[int, int], strides: tuple[int, int], start: int, item_bytes: int = 1
    ) -> np.ndarray:
        """Read items that lie `strides` bytes apart from byte `start` on, as [rows, bytes].

        They lie in too many runs for a system call each, so the file is mapped briefly.
        """
        lead = self.offset % mmap.ALLOCATIONGRANULARITY  # A mapping must start this far before the tensor.
        with (
            as_bad_input(f"Cannot read {self.shard}", OSError, ValueError),
            self.shard.open("rb") as file,
            mmap.mmap(file.fileno(), lead + self.size, access=mmap.ACCESS_READ, offset=self.offset - lead) as mapped,
        ):
            if strides[0] >= strides[1]:  # A transposed matrix goes through its pages many times.
                mapped.madvise(mmap.MADV_SEQUENTIAL)
            items = np.ndarray(shape, f"u{item_bytes}", buffer=mapped, offset=lead + start, strides=strides).copy()
        return items.view(np.uint8)
