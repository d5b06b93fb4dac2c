"""llama.cpp's converter rearranges or recomputes some tensors. These read as they were before that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.sizes import ceil_div


@dataclass(frozen=True)
class _ByHeads(StoredTensor, ABC):
    """Any of its rows are made from the whole heads that they are in. Its `size` is what `read` returns."""

    head_rows: int
    first_row: int  # in the whole tensor

    @abstractmethod
    def _read_heads(self, heads: range) -> np.ndarray:
        """Return the bytes of these heads' rows, in order."""

    def rows(self, rows: range) -> Self:
        return replace(super().rows(rows), first_row=self.first_row + rows.start)

    def read(self) -> np.ndarray:
        height = self.shape[0]
        heads = range(self.first_row // self.head_rows, ceil_div(self.first_row + height, self.head_rows))
        rows = self._read_heads(heads).reshape(len(heads) * self.head_rows, self.size // height)
        skipped = self.first_row % self.head_rows
        return rows[skipped : skipped + height].ravel()

    def read_columns(self, columns: range) -> np.ndarray:
        height, width = self.shape
        row_bytes = self.size // height
        rows = self.read().reshape(height, row_bytes)
        return np.ascontiguousarray(rows[:, row_bytes * columns.start // width : row_bytes * columns.stop // width])


@dataclass(frozen=True)
class UnpairedRows(_ByHeads):
    """The file has rows i and i + half of each head next to each other. Whole rows move, so blocks stay as they are."""

    paired: StoredTensor

    @classmethod
    def of(cls, paired: StoredTensor, head_dim: int) -> Self:
        return cls(**_place(paired), head_rows=head_dim, first_row=0, paired=paired)

    def extents(self) -> list[StoredTensor]:
        return [self.paired]

    def _read_heads(self, heads: range) -> np.ndarray:
        pairs = self.paired.rows(range(heads.start * self.head_rows, heads.stop * self.head_rows)).read()
        return pairs.reshape(len(heads), self.head_rows // 2, 2, -1).swapaxes(1, 2)


@dataclass(frozen=True)
class _FromSource(_ByHeads, ABC):
    """It is made from one other tensor, which may itself be rearranged."""

    source: StoredTensor

    def extents(self) -> list[StoredTensor]:
        return self.source.extents()


@dataclass(frozen=True)
class ChosenHeads(_FromSource):
    """These are some heads of a tensor, in any order. Whole rows move, so blocks stay as they are."""

    order: Sequence[int]  # each head's place in the source

    @classmethod
    def of(cls, source: StoredTensor, head_rows: int, order: Sequence[int]) -> Self:
        as_tall = source.rows(range(len(order) * head_rows))
        return cls(**_place(as_tall), head_rows=head_rows, first_row=0, source=source, order=order)

    def _read_heads(self, heads: range) -> np.ndarray:
        firsts = [self.order[head] * self.head_rows for head in heads]
        return np.concatenate([self.source.rows(range(first, first + self.head_rows)).read() for first in firsts])


@dataclass(frozen=True)
class ChosenColumns(_FromSource):
    """A matrix's columns are in equal runs of whole blocks, and these are some of those, in any order."""

    runs: int  # in the source
    order: Sequence[int]  # each run's place there

    @classmethod
    def of(cls, source: StoredTensor, runs: int, order: Sequence[int]) -> Self:
        height, width, *rest = source.shape
        as_wide = replace(
            source, shape=(height, width // runs * len(order), *rest), size=source.size // runs * len(order)
        )
        return cls(**_place(as_wide), head_rows=1, first_row=0, source=source, runs=runs, order=order)

    def _read_heads(self, heads: range) -> np.ndarray:
        return self.source.rows(heads).read().reshape(len(heads), self.runs, -1).take(self.order, axis=1)


@dataclass(frozen=True)
class Recomputed(_FromSource):
    """A small tensor is decoded to float32, and a function gives each number the value that it had."""

    function: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, source: StoredTensor, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        decoded = replace(source, dtype="F32", size=math.prod(source.shape) * np.dtype(np.float32).itemsize)
        head_rows = source.shape[0] if len(source.shape) == 1 else 1  # A vector's blocks would run along it.
        return cls(**_place(decoded), head_rows=head_rows, first_row=0, source=source, function=function)

    def _read_heads(self, heads: range) -> np.ndarray:
        rows = self.source if len(self.source.shape) == 1 else self.source.rows(heads)
        return self.function(decoded(rows)).view(np.uint8)


@dataclass(frozen=True)
class JoinedRows(_ByHeads):
    """One matrix's rows follow another's. If the two differ in type, both are decoded to float32."""

    upper: StoredTensor
    lower: StoredTensor

    @classmethod
    def of(cls, upper: StoredTensor, lower: StoredTensor) -> Self:
        if upper.dtype != lower.dtype:
            upper, lower = _in_float32(upper), _in_float32(lower)
        as_tall = upper.rows(range(upper.shape[0] + lower.shape[0]))
        return cls(**_place(as_tall), head_rows=1, first_row=0, upper=upper, lower=lower)

    def extents(self) -> list[StoredTensor]:
        return [*self.upper.extents(), *self.lower.extents()]

    def _read_heads(self, heads: range) -> np.ndarray:
        join = self.upper.shape[0]
        above = range(heads.start, min(heads.stop, join))
        below = range(max(heads.start - join, 0), heads.stop - join)
        pieces = ((self.upper, above), (self.lower, below))
        return np.concatenate([matrix.rows(rows).read() for matrix, rows in pieces if rows])


@dataclass(frozen=True)
class JoinedExpansion(_ByHeads):
    """This is latent attention's `kv_b_proj`, which the file has in two halves, with each head's keys transposed.

    The keys' blocks run along what are columns here, so it is decoded to float32.
    """

    keys: StoredTensor  # [heads, rank, key's width]
    values: StoredTensor  # [heads, value's width, rank]

    @classmethod
    def of(cls, keys: StoredTensor, values: StoredTensor) -> Self:
        heads, rank, key_dim = keys.shape
        head_rows = key_dim + values.shape[1]
        return cls(
            shard=keys.shard,
            dtype="F32",
            shape=(heads * head_rows, rank),
            offset=keys.offset,
            size=heads * head_rows * rank * np.dtype(np.float32).itemsize,
            head_rows=head_rows,
            first_row=0,
            keys=keys,
            values=values,
        )

    def extents(self) -> list[StoredTensor]:
        return [self.keys, self.values]

    def _read_heads(self, heads: range) -> np.ndarray:
        keys = decoded(self.keys.rows(heads))
        values = decoded(self.values.rows(heads))
        return np.ascontiguousarray(np.concatenate([keys.swapaxes(1, 2), values], axis=1)).view(np.uint8)


def column_halves(matrix: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
    """Return a matrix's left half and its right half. If a block straddles them, both are decoded to float32."""
    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[matrix.dtype]]
    if matrix.shape[1] % (2 * block):
        matrix = _in_float32(matrix)
    return ChosenColumns.of(matrix, runs=2, order=[0]), ChosenColumns.of(matrix, runs=2, order=[1])


def _in_float32(tensor: StoredTensor) -> StoredTensor:
    return Recomputed.of(tensor, lambda weights: weights)


def _place(tensor: StoredTensor) -> dict[str, Any]:
    return {field.name: getattr(tensor, field.name) for field in fields(StoredTensor)}


def decoded(tensor: StoredTensor) -> np.ndarray:
    """Read a tensor of any of GGUF's types as float32."""
    raw = tensor.read().reshape(*tensor.shape[:-1], -1)
    return dequantize(raw, GGMLQuantizationType[tensor.dtype])
