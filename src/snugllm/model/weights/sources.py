"""Which of a checkpoint's tensors fill a parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout
from snugllm.kernels.fp8 import FP8
from snugllm.model.weights.repack import Repacker
from snugllm.spec.formats import FLOATS, WHOLE, Part, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div

Role: TypeAlias = Literal["matrix", "scale", "zero", "bias", "norm", "embedding", "head", "router"]

MOST_READ = 2**24
"""Bytes in one read of rows."""

READERS = 4
"""Reads at once. A lone one would leave the disk idle while its piece is converted and copied."""


class Source(NamedTuple):
    """A checkpoint's tensor, and the region of a parameter that it fills."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # that it may have
    dtypes: tuple[str, ...] = FLOATS
    region: tuple[int | slice, ...] = ()
    convert: Callable[[Tensor], Tensor] | None = None
    entries: range | None = None  # Of a stack, each of these fills that region of one of the parameter's.
    rows: range | None = None  # If given, only these are read,
    columns: range | None = None  # and only these of each.
    at_once: bool = False  # Else `convert` takes any run of the rows, and a few are read at a time.

    @classmethod
    def plain(cls, name: str, rows: Cut, rest: tuple[int, ...] = (), first: int = 0) -> "Source":
        """A rank's rows of a tensor that is never quantised."""
        return cls(name, ((rows.whole, *rest),), region=(slice(first, first + len(rows)),), rows=rows.own)


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    role: Role
    layouts: Callable[[], list[list[Source]]]  # the ways that checkpoints store it; each fills it whole
    piece: int  # at least the elements of the largest read

    @property
    def scratch(self) -> int:
        """What one reader holds at once: a piece as it is stored, at worst in float32, and converted."""
        return self.piece * {FP8: 2, torch.uint8: 8}.get(self.tensor.dtype, 4 + self.tensor.itemsize)


class StoredMatrix(NamedTuple):
    """One matrix of a checkpoint, or one stack, and the place of a rank's rows among those that they are joined to."""

    weight: str
    first_row: int
    rows: Cut
    place: int | None = None  # in the stack that it joins
    entries: Cut | None = None  # if it is a stack itself

    def source(self, part: Part, stored_as: WeightFormat, layout: Layout, columns: Cut) -> Source:
        whole, repacker = self.rows.whole, Repacker(stored_as, layout, self.rows, columns)
        shapes: list[tuple[int, ...]] = [part.shape(whole, columns.whole)]
        region: tuple[int | slice, ...]
        down = across = None  # Scales are read whole: they are small, and their shapes vary.
        if part is stored_as.values:
            down, across = part.window(self.rows.own, columns.own)
            repack, region = repacker.values, (slice(self.first_row, self.first_row + len(self.rows)),)
        else:
            repack = repacker.scales if part is stored_as.scales else repacker.zeros
            first = self.first_row // layout.scale_rows
            region = (slice(None), slice(first, first + ceil_div(len(self.rows), layout.scale_rows)))
            if layout.kind == "fp8" and stored_as.block in ((1, WHOLE), (WHOLE, WHOLE)):
                shapes += [(whole, 1), (whole,), (1, 1), (1,), ()]  # Writers differ, even from their config.
        return Source(
            part.name(self.weight),
            tuple(((self.entries.whole, *shape) for shape in shapes) if self.entries else shapes),
            part.dtypes,
            region if self.place is None else (self.place, *region),
            repack,
            self.entries.own if self.entries else None,
            down,
            across,
            at_once=not part.by_rows,
        )
