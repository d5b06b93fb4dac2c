"""A parameter knows which of a checkpoint's tensors fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from snugllm.kernels.codecs.codec import Codec
from snugllm.kernels.codecs.matrix import Layout
from snugllm.model.weights.repack import Repacker
from snugllm.spec.formats import FLOATS, PartName, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div

Role: TypeAlias = Literal["matrix", "scales", "extras", "bias", "norm", "embedding", "head", "router"]
"""A matrix's values have the role of the matrix, and its other tensors the names of their parts."""

MOST_READ = 2**24
"""One read of rows takes at most this many bytes."""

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
    rows: range | None = None  # If given, only these are read,
    columns: range | None = None  # and only these of each.
    at_once: bool = False  # Else `convert` takes any run of the rows, and a few are read at a time.
    codec: Codec | None = None  # if it fills a matrix's values

    @classmethod
    def plain(cls, name: str, rows: Cut, rest: tuple[int, ...] = (), first: int = 0) -> "Source":
        """Return the source of a rank's rows of a tensor that is never quantised."""
        return cls(name, shapes=((rows.whole, *rest),), region=(slice(first, first + len(rows)),), rows=rows.own)


@dataclass(frozen=True)
class Parameter:
    """A parameter is one tensor of a rank's weights."""

    tensor: Tensor
    role: Role
    alternatives: Callable[[], list[list[Source]]]  # the ways that checkpoints store it; each fills it whole
    piece: int  # at least the elements of the largest read
    layout: Layout | None = None  # of the matrix that it is a part of, if any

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
        loading_bytes = self.layout.tensors[self.part].loading_bytes if self.layout else None
        return self.piece * (loading_bytes or 4 + self.tensor.itemsize)


class StoredMatrix(NamedTuple):
    """This is a checkpoint's matrix or stack, and the place of a rank's rows among those that they are joined to."""

    weight: str
    first_row: int
    rows: Cut
    place: int | None = None  # in the stack that it joins
    entries: Cut | None = None  # if it is a stack itself

    def source(self, name: PartName, stored_as: WeightFormat, layout: Layout, columns: Cut) -> Source:
        """Return the source of one of the matrix's parts."""
        part = stored_as.named_parts[name]
        repacker = Repacker(stored_as, part, layout, rows=self.rows, columns=columns)
        shapes = part.shapes(rows=self.rows.whole, columns=columns.whole)
        if self.entries:
            shapes = [(self.entries.whole, *shape) for shape in shapes]
        place = () if self.place is None else (self.place,)

        rows_read = columns_read = None  # Scales are read whole: they are small, and their shapes vary.
        region: tuple[slice, ...]
        if name == "values":
            rows_read, columns_read = part.window(rows=self.rows.own, columns=columns.own)
            region = (slice(self.first_row, self.first_row + len(self.rows)),)
            convert = repacker.values
        else:
            first = self.first_row // layout.scale_rows
            region = (slice(None), slice(first, first + ceil_div(len(self.rows), layout.scale_rows)))
            convert = repacker.by_group
        return Source(
            name=part.name(self.weight),
            shapes=tuple(shapes),
            dtypes=part.dtypes,
            region=place + region,
            convert=convert,
            entries=self.entries.own if self.entries else None,
            rows=rows_read,
            columns=columns_read,
            at_once=not part.by_rows,
            codec=layout.codec if name == "values" else None,
        )
