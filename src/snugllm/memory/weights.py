"""A model's parameters, and which of a checkpoint's tensors fill each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.fp8 import FP8
from snugllm.kernels.matrix import Layout, Matrix
from snugllm.memory.arena import Arena, torch_dtype
from snugllm.memory.repack import repack_scales, repack_values, repack_zeros
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS, WHOLE, DType, Part, WeightFormat
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import ceil_div

Role: TypeAlias = Literal["matrix", "scale", "zero", "bias", "norm", "embedding", "head", "router"]

_MOST_ELEMENTS = 2**44


class Source(NamedTuple):
    """A checkpoint's tensor, and the region of a parameter that it fills."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # that it may have
    dtypes: tuple[str, ...] = FLOATS
    region: tuple[int | slice, ...] = ()
    convert: Callable[[Tensor], Tensor] | None = None
    stacked: bool = False  # Each of its entries fills that region of one of the parameter's.


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    role: Role
    layouts: Callable[[], list[list[Source]]]  # the ways that checkpoints store it; each fills it whole
    piece: int  # the most elements of it that one read fills

    @property
    def scratch(self) -> int:
        """What loading holds at once: a piece as it is stored, at worst in float32, and converted."""
        return self.piece * {FP8: 2, torch.uint8: 8}.get(self.tensor.dtype, 4 + self.tensor.itemsize)


class Weights:
    """Layers take their parameters from here. `modules` maps names to rows, which are joined in order."""

    def __init__(self, arena: Arena, dtype: DType, quantisation: Quantisation) -> None:
        self.arena = arena
        self.dtype = torch_dtype(dtype)
        self.parameters: list[Parameter] = []
        self.format_names: dict[str, None] = {}  # in use, in the order met
        self._quantisation = quantisation

    def format_of(self, module: str) -> WeightFormat:
        return self._quantisation.format_of([f"{module}.weight"])

    def plain(
        self, names: Sequence[str], shape: tuple[int, ...], role: Role, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A tensor that is never quantised, stored under any one of `names`."""
        return self._add(shape, dtype or self.dtype, role, lambda: [[Source(name, (shape,))] for name in names])

    def joined(self, lengths: Mapping[str, int], role: Role) -> Tensor:
        """Vectors, end to end."""
        sources = [Source(name, ((size,),), region=(slice(at, at + size),)) for name, at, size in _runs(lengths)]
        return self._add((sum(lengths.values()),), self.dtype, role, lambda: [sources])

    def matrix(self, modules: Mapping[str, int], columns: int) -> Matrix:
        stored = [_Stored(f"{name}.weight", first, rows) for name, first, rows in _runs(modules)]
        return self._matrix(self.format_of(next(iter(modules))), lambda: [stored], list(modules.values()), columns)

    def scorer(self, names: Sequence[str], rows: int, columns: int, role: Role) -> Matrix:
        """A router or the head, stored under any one of `names`. Writers seldom quantise these."""
        stored_as = self._quantisation.format_of(names, usually_quantised=False)
        return self._matrix(stored_as, lambda: [[_Stored(name, 0, rows)] for name in names], [rows], columns, role)

    def stack(self, count: int, modules: Mapping[str, int], columns: int, whole: Sequence[str]) -> Matrix:
        """Matrices stored one by one, with their index for {} in `modules`, or under any one name in `whole`."""

        def layouts() -> list[list[_Stored]]:
            runs = list(_runs(modules))
            singly = [_Stored(f"{name.format(i)}.weight", at, rows, i) for i in range(count) for name, at, rows in runs]
            return [singly, *([_Stored(name, 0, sum(modules.values()), entries=count)] for name in whole)]

        stored_as = self._quantisation.format_of([f"{next(iter(modules)).format(0)}.weight", *whole])
        return self._matrix(stored_as, layouts, list(modules.values()), columns, stack=(count,))

    def _matrix(
        self,
        stored_as: WeightFormat,
        layouts: Callable[[], list[list["_Stored"]]],
        heights: Sequence[int],
        columns: int,
        role: Role = "matrix",
        stack: tuple[int, ...] = (),
    ) -> Matrix:
        self.format_names[stored_as.name] = None
        height, group = stored_as.block
        scale_rows = 1 if height == WHOLE else math.gcd(height, *heights[:-1])
        layout = Layout(stored_as.kind, sum(heights), columns, scale_rows, group if group < columns else WHOLE)

        def add(part: Part, shape: tuple[int, int], dtype: torch.dtype, role: Role) -> Tensor:
            def sources() -> list[list[Source]]:
                return [[each.source(part, stored_as, layout) for each in stored] for stored in layouts()]

            return self._add((*stack, *shape), dtype, role, sources, piece=shape)

        value_type = {"plain": self.dtype, "fp8": FP8, "int4": torch.uint8}[layout.kind]
        scale_type = torch.float32 if layout.kind == "fp8" else self.dtype
        by_group = (layout.groups, layout.scale_pitch)
        return Matrix(
            layout,
            add(stored_as.values, (layout.rows, layout.pitch), value_type, role),
            add(stored_as.scales, by_group, scale_type, "scale") if stored_as.scales else None,
            add(stored_as.zeros, by_group, torch.uint8, "zero") if stored_as.zeros else None,
        )

    def _add(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        role: Role,
        layouts: Callable[[], list[list[Source]]],
        piece: tuple[int, ...] | None = None,
    ) -> Tensor:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise BadInputError(f"The config's sizes call for a tensor of {list(shape)}, which no model has.")
        tensor = self.arena.take("weights", shape, dtype)
        self.parameters.append(Parameter(tensor, role, layouts, math.prod(piece or shape)))
        return tensor


class _Stored(NamedTuple):
    """One matrix of a checkpoint, or one stack, and its place among those that it is joined to."""

    weight: str
    first_row: int
    rows: int
    place: int | None = None  # in the stack that it joins
    entries: int | None = None  # if it is a stack itself

    def source(self, part: Part, stored_as: WeightFormat, layout: Layout) -> Source:
        shapes: list[tuple[int, ...]] = [part.shape(self.rows, layout.columns)]
        region: tuple[int | slice, ...]
        if part is stored_as.values:
            repack, region = repack_values, (slice(self.first_row, self.first_row + self.rows),)
        else:
            repack = repack_scales if part is stored_as.scales else repack_zeros
            first = self.first_row // layout.scale_rows
            region = (slice(None), slice(first, first + ceil_div(self.rows, layout.scale_rows)))
            if layout.kind == "fp8" and stored_as.block in ((1, WHOLE), (WHOLE, WHOLE)):
                shapes += [(self.rows, 1), (self.rows,), (1, 1), (1,), ()]  # Writers differ, even from their config.
        return Source(
            part.name(self.weight),
            tuple(shapes if self.entries is None else ((self.entries, *shape) for shape in shapes)),
            part.dtypes,
            region if self.place is None else (self.place, *region),
            partial(repack, stored_as=stored_as, layout=layout, rows=self.rows),
            stacked=self.entries is not None,
        )


def _runs(lengths: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    """Each name, where it starts, and its length."""
    return zip(lengths, accumulate(lengths.values(), initial=0), lengths.values(), strict=False)
