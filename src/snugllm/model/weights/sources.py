"""A parameter knows which of a checkpoint's tensors fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.checkpoint.strided import Strand
from snugllm.kernels.codecs.codec import Codec
from snugllm.kernels.codecs.ggml import unpack
from snugllm.kernels.codecs.matrix import Layout
from snugllm.model.weights.conversions import cache_scales_of, quantise_to_fp8
from snugllm.model.weights.repack import Repacker
from snugllm.spec.formats import FLOATS, FP8_ON_LOADING, WHOLE, GgufFormat, PartName, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div

Role: TypeAlias = Literal[
    "matrix", "scales", "extras", "bias", "norm", "embedding", "head", "router", "cache", "integers"
]
"""A matrix's values have the role of the matrix, and its other tensors the names of their parts."""

MOST_READ = 2**24
"""One read of rows takes at most this many bytes."""

MOST_RECODED = 2**22
"""One read takes at most this many weights, if they are unpacked, decoded or quantised as they load."""

RECODING_BYTES = 20
"""A reader holds at most this many bytes for each of those weights. Unpacking Q8_0 is allowed the most."""

READERS = 4
"""This many reads run at once. A lone one would leave the disk idle while its piece is converted and copied."""


class Source(NamedTuple):
    """A source is a checkpoint's tensor, and the region of a parameter that it fills."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # that it may have
    dtypes: tuple[str, ...] = FLOATS
    region: tuple[int | slice, ...] = ()
    convert: Callable[[Tensor], Tensor] | None = None
    entries: range | None = None  # Of a stack, each of these fills that region of one of the parameter's.
    strand: Strand | None = None  # If given, only this matrix within each entry is read.
    rows: range | None = None  # If given, only these are read,
    columns: range | None = None  # and only these of each.
    at_once: bool = False  # Else `convert` takes any run of the rows, and a few are read at a time.
    codec: Codec | None = None  # if it fills a matrix's values
    is_recoded: bool = False  # whether it is one of several parts that the same rows of weights become
    by_group: bool = False  # whether those rows are the region's columns

    @classmethod
    def plain(cls, name: str, rows: Cut, rest: tuple[int, ...] = (), first: int = 0) -> "Source":
        """Return the source of a rank's rows of a tensor that is never quantised."""
        shapes = ((rows.whole, *rest),)
        region = (slice(first, first + len(rows)),)
        if rest:
            return cls(name, shapes, region=region, rows=rows.own)
        # A vector is read whole, since GGUF's blocks would run along it.
        return cls(name, shapes, region=region, convert=itemgetter(slice(rows.own.start, rows.own.stop)))

    @classmethod
    def taps(cls, name: str, channels: Cut, taps: int) -> "Source":
        """Return the source of a rank's channels of a depthwise convolution, which become columns."""
        own = channels.own
        shapes = ((channels.whole, 1, taps), (channels.whole, taps))
        return cls(name, shapes, convert=lambda stored: stored[own.start : own.stop].flatten(1).T)

    @classmethod
    def cache_scales(cls, name: str, heads: Cut) -> "Source":
        """Return the source of the scales of a rank's keys or values."""
        shapes = [(length, *ones) for length in (1, heads.whole) for ones in ((), (1,), (1, 1))]
        return cls(name, shapes=((), *shapes), convert=partial(cache_scales_of, heads.own))


@dataclass(frozen=True)
class Parameter:
    """A parameter is one tensor of a rank's weights."""

    tensor: Tensor
    role: Role
    alternatives: Callable[[], list[list[Source]]]  # the ways that checkpoints store it; each fills it whole
    piece: int  # at least the elements of the largest read
    layout: Layout | None = None  # of the matrix that it is a part of, if any
    matrix_role: Role | None = None
    is_recoded: bool = False  # If so, `piece` counts weights.
    dummy: Callable[[torch.Generator], Tensor] | None = None  # makes its values, where not any random ones will do

    @property
    def part(self) -> PartName:
        """This is which of its matrix's tensors it is."""
        match self.role:
            case "scales" | "extras":
                return self.role
            case _:
                return "values"

    @property
    def scratch(self) -> int:
        """One reader holds this many bytes at once: a piece as it is stored, at worst in float32, and converted."""
        if self.is_recoded:
            return self.piece * RECODING_BYTES
        loading_bytes = self.layout.tensors[self.part].loading_bytes if self.layout else None
        return self.piece * (loading_bytes or 4 + self.tensor.itemsize)


class StoredMatrix(NamedTuple):
    """This is a checkpoint's matrix or stack, and the place of a rank's rows among those that they are joined to."""

    weight: str
    first_row: int
    rows: Cut
    place: int | None = None  # in the stack that it joins
    entries: Cut | None = None  # if it is a stack itself
    strand: Strand | None = None  # if that is in gpt-oss's order
    numbers: range | None = None  # If given, `weight` has {} for each of these, and they fill places from the first.
    whole: str | None = None  # the matrix that this is a shard of, under whose name any scale of all its rows is
    is_table: bool = False  # If so, even its scales are too many for one read.

    def sources(self, name: PartName, stored_as: WeightFormat, layout: Layout, columns: Cut) -> list[Source]:
        """Return the sources of one of the matrix's parts. Those of numbered matrices share all that they can."""
        source = self._one_source(name, stored_as, layout, columns)
        if self.numbers is None:
            return [source]
        template, shapes, dtypes, region, *others = source
        return [
            Source._make((template.format(number), shapes, dtypes, (place, *region), *others))
            for place, number in enumerate(self.numbers)
        ]

    def _one_source(self, name: PartName, stored_as: WeightFormat, layout: Layout, columns: Cut) -> Source:
        """Return the source of one of the matrix's parts."""
        part = stored_as.named_parts.get(name, stored_as.values)
        height = self.rows.whole * (self.strand.matrices if self.strand else 1)
        shapes = part.shapes(rows=height, columns=columns.whole)
        if self.strand and self.strand.transposed:
            shapes = [shape[::-1] for shape in shapes]
        if self.entries:
            shapes = [(self.entries.whole, *shape) for shape in shapes]
        source = Source(
            name=part.name(self.whole if self.whole and part.block[0] == WHOLE else self.weight),
            shapes=tuple(shapes),
            dtypes=part.dtypes,
            region=self._region(name, layout),
            entries=self.entries.own if self.entries else None,
            strand=self.strand,
            codec=layout.codec if name == "values" else None,
        )
        if is_recoded(stored_as):
            source = source._replace(rows=self.rows.own, is_recoded=True, by_group=name != "values")
            if isinstance(stored_as, GgufFormat):
                return source._replace(convert=partial(unpack, layout.kind, name), columns=columns.own)
            return source._replace(convert=partial(quantise_to_fp8, name, columns.own))

        repacker = Repacker(stored_as, part, layout, rows=self.rows, columns=columns)
        if name != "values" and self.is_table and part.by_rows:
            return source._replace(convert=repacker.run_by_group, rows=self.rows.own, by_group=True)
        if name != "values":  # Scales are read whole: they are small, and their shapes vary.
            return source._replace(convert=repacker.by_group)
        rows_read, columns_read = part.window(rows=self.rows.own, columns=columns.own)
        return source._replace(convert=repacker.values, rows=rows_read, columns=columns_read, at_once=not part.by_rows)

    def _region(self, name: PartName, layout: Layout) -> tuple[int | slice, ...]:
        place = () if self.place is None else (self.place,)
        if name == "values":
            return *place, slice(self.first_row, self.first_row + len(self.rows))
        first = self.first_row // layout.scale_rows
        return *place, slice(None), slice(first, first + ceil_div(len(self.rows), layout.scale_rows))


def is_recoded(stored_as: WeightFormat) -> bool:
    """Tell whether one stored tensor becomes all the tensors of the format's codec."""
    return isinstance(stored_as, GgufFormat) or stored_as == FP8_ON_LOADING
