"""A rank's blocks take their parameters from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.weights.sources import MOST_READ, Parameter, Role, Source, StoredMatrix
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import WHOLE, DType, PartName, WeightFormat
from snugllm.spec.placement import UNSHARDED, Cut, Shard
from snugllm.spec.quantisation import Quantisation

Modules: TypeAlias = Mapping[str, int | Cut]
"""These are the names of modules, and the rows of each, which are joined in order."""

_MOST_ELEMENTS = 2**44


class Stack(NamedTuple):
    """A stack holds some of a layer's experts."""

    entries: Cut
    in_host: bool = False


class _Joined(NamedTuple):
    """This is one module's share of a joined tensor."""

    name: str
    first: int  # where the rank's rows of it start
    rows: Cut


class Weights:
    """It takes each parameter's memory from the arena, and notes what will fill it."""

    def __init__(self, arena: Arena, dtype: DType, quantisation: Quantisation, shard: Shard = UNSHARDED) -> None:
        self.arena = arena
        self.shard = shard
        self.dtype = torch_dtype(dtype)
        self.parameters: list[Parameter] = []
        self.format_names: dict[str, None] = {}  # in use, in the order met
        self._quantisation = quantisation

    def format_of(self, module: str) -> WeightFormat:
        return self._quantisation.format_of([f"{module}.weight"])

    def plain(
        self,
        names: Sequence[str],
        shape: tuple[int | Cut, *tuple[int, ...]],
        role: Role,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return a tensor that is never quantised, and is stored under any one of `names`."""
        rows = Cut.of(shape[0])
        rest = shape[1:]
        tensor = self._take((len(rows), *rest), dtype or self.dtype)
        alternatives = [[Source.plain(name, rows, rest)] for name in names]
        self.parameters.append(Parameter(tensor, role, lambda: alternatives, piece=min(tensor.numel(), MOST_READ)))
        return tensor

    def joined(self, lengths: Modules, role: Role) -> Tensor:
        """Return vectors, end to end."""
        joined = _join(lengths)
        tensor = self._take((sum(len(each.rows) for each in joined),), self.dtype)
        sources = [Source.plain(each.name, each.rows, first=each.first) for each in joined]
        self.parameters.append(Parameter(tensor, role, lambda: [sources], piece=len(tensor)))
        return tensor

    def matrix(self, modules: Modules, columns: int | Cut) -> Matrix:
        """Return the rows of these modules, which share a format, as one matrix."""
        joined = _join(modules)
        stored = [StoredMatrix(f"{each.name}.weight", each.first, each.rows) for each in joined]
        return self._matrix(self.format_of(joined[0].name), lambda: [stored], modules, columns)

    def scorer(self, names: Sequence[str], rows: int | Cut, columns: int, role: Role) -> Matrix:
        """Return a router or the head, which is stored under any one of `names`. Writers seldom quantise these."""
        stored_as = self._quantisation.format_of(names, usually_quantised=False)
        alternatives = [[StoredMatrix(name, 0, Cut.of(rows))] for name in names]
        return self._matrix(stored_as, lambda: alternatives, {names[0]: rows}, columns, role)

    def stack(self, stack: Stack, modules: Modules, columns: int | Cut, whole: Sequence[str]) -> Matrix:
        """Return matrices that are stored one by one, with their index for {} in `modules`, or as one of `whole`."""
        joined = _join(modules)

        def alternatives() -> list[list[StoredMatrix]]:
            singly = [
                StoredMatrix(f"{each.name.format(entry)}.weight", each.first, each.rows, place=place)
                for place, entry in enumerate(stack.entries.own)
                for each in joined
            ]
            return [singly] + [_fused(name, joined, stack.entries) for name in whole]

        stored_as = self._quantisation.format_of([f"{joined[0].name.format(0)}.weight", *whole])
        return self._matrix(stored_as, alternatives, modules, columns, stack=stack)

    def _matrix(
        self,
        stored_as: WeightFormat,
        alternatives: Callable[[], list[list[StoredMatrix]]],
        modules: Modules,
        columns: int | Cut,
        role: Role = "matrix",
        stack: Stack | None = None,
    ) -> Matrix:
        self.format_names[stored_as.name] = None
        heights = [Cut.of(rows) for rows in modules.values()]
        across = Cut.of(columns)
        layout = _layout(stored_as, heights, len(across))
        unsharded = _layout(stored_as, [Cut.of(rows.whole) for rows in heights], across.whole)
        entries = (len(stack.entries),) if stack else ()

        def sources(name: PartName) -> list[list[Source]]:
            return [[each.source(name, stored_as, layout, across) for each in stored] for stored in alternatives()]

        tensors: dict[str, Tensor] = {}
        for name, part in stored_as.named_parts.items():
            spec = layout.tensors[name]
            tensor = self._take(entries + spec.shape, spec.dtype or self.dtype, in_host=bool(stack and stack.in_host))
            piece = math.prod(unsharded.tensors[name].shape)
            if name == "values" and part.by_rows:
                piece = min(piece, MOST_READ)
            own_role = role if name == "values" else name
            self.parameters.append(Parameter(tensor, own_role, partial(sources, name), piece, layout))
            tensors[name] = tensor
        matrix = Matrix(layout, **tensors)
        native.place(matrix, parts=len(modules) if stack else 1)
        return matrix

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype, *, in_host: bool = False) -> Tensor:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise BadInputError(f"The config's sizes call for a tensor of {list(shape)}, which no model has.")
        return self.arena.take("experts" if in_host else "weights", shape, dtype)


def _layout(stored_as: WeightFormat, heights: Sequence[Cut], columns: int) -> Layout:
    """Return the layout of joined matrices. No block of scales may straddle a join, or a cut between two ranks."""
    height, group = stored_as.block
    joins = [rows.whole for rows in heights[:-1]]
    cuts = [rows.grain for rows in heights]
    return Layout(
        stored_as.kind,
        rows=sum(len(rows) for rows in heights),
        columns=columns,
        scale_rows=1 if height == WHOLE else math.gcd(height, *joins, *cuts),
        group=group if group < columns else WHOLE,
    )


def _join(modules: Modules) -> list[_Joined]:
    joined = []
    first = 0
    for name, height in modules.items():
        rows = Cut.of(height)
        joined.append(_Joined(name, first, rows))
        first += len(rows)
    return joined


def _fused(name: str, joined: Sequence[_Joined], entries: Cut) -> list[StoredMatrix]:
    """Find the same rows in one stack that has all the modules. If they are all of it, one read does."""
    total = sum(each.rows.whole for each in joined)
    if sum(len(each.rows) for each in joined) == total:
        return [StoredMatrix(name, 0, Cut.of(total), entries=entries)]
    stored = []
    start = 0
    for each in joined:
        own = range(start + each.rows.own.start, start + each.rows.own.stop)
        stored.append(StoredMatrix(name, each.first, Cut(total, own), entries=entries))
        start += each.rows.whole
    return stored
