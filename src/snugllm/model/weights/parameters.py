"""One rank's parameters, which its layers take from here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.fp8 import FP8
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.weights.sources import MOST_READ, Parameter, Role, Source, StoredMatrix
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import WHOLE, DType, Part, WeightFormat
from snugllm.spec.placement import UNSHARDED, Cut, Shard
from snugllm.spec.quantisation import Quantisation

Modules: TypeAlias = Mapping[str, int | Cut]
"""Names, and the rows of each, which are joined in order."""

_MOST_ELEMENTS = 2**44


class Stack(NamedTuple):
    """Some of a layer's experts."""

    entries: Cut
    in_host: bool = False


class Weights:
    def __init__(self, arena: Arena, dtype: DType, quantisation: Quantisation, shard: Shard = UNSHARDED) -> None:
        self.arena, self.shard = arena, shard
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
        """A tensor that is never quantised, stored under any one of `names`."""
        rows, rest = Cut.of(shape[0]), shape[1:]
        tensor = self._take((len(rows), *rest), dtype or self.dtype)
        layouts = [[Source.plain(name, rows, rest)] for name in names]
        self.parameters.append(Parameter(tensor, role, lambda: layouts, min(tensor.numel(), MOST_READ)))
        return tensor

    def joined(self, lengths: Modules, role: Role) -> Tensor:
        """Vectors, end to end."""
        runs = list(_runs(lengths))
        tensor = self._take((sum(len(rows) for *_, rows in runs),), self.dtype)
        sources = [Source.plain(name, rows, first=first) for name, first, rows in runs]
        self.parameters.append(Parameter(tensor, role, lambda: [sources], len(tensor)))
        return tensor

    def matrix(self, modules: Modules, columns: int | Cut) -> Matrix:
        stored = [StoredMatrix(f"{name}.weight", first, rows) for name, first, rows in _runs(modules)]
        return self._matrix(self.format_of(next(iter(modules))), lambda: [stored], modules, columns)

    def scorer(self, names: Sequence[str], rows: int | Cut, columns: int, role: Role) -> Matrix:
        """A router or the head, stored under any one of `names`. Writers seldom quantise these."""
        stored_as = self._quantisation.format_of(names, usually_quantised=False)
        layouts = [[StoredMatrix(name, 0, Cut.of(rows))] for name in names]
        return self._matrix(stored_as, lambda: layouts, {names[0]: rows}, columns, role)

    def stack(self, stack: Stack, modules: Modules, columns: int | Cut, whole: Sequence[str]) -> Matrix:
        """Matrices stored one by one, with their index for {} in `modules`, or under any one name in `whole`."""

        def layouts() -> list[list[StoredMatrix]]:
            runs = list(_runs(modules))
            singly = [
                StoredMatrix(f"{name.format(entry)}.weight", first, rows, place)
                for place, entry in enumerate(stack.entries.own)
                for name, first, rows in runs
            ]
            fused = _fused_runs(runs)
            return [singly, *([StoredMatrix(name, *run, entries=stack.entries) for run in fused] for name in whole)]

        stored_as = self._quantisation.format_of([f"{next(iter(modules)).format(0)}.weight", *whole])
        return self._matrix(stored_as, layouts, modules, columns, stack=stack)

    def _matrix(
        self,
        stored_as: WeightFormat,
        layouts: Callable[[], list[list[StoredMatrix]]],
        modules: Modules,
        columns: int | Cut,
        role: Role = "matrix",
        stack: Stack | None = None,
    ) -> Matrix:
        self.format_names[stored_as.name] = None
        heights, across = list(map(Cut.of, modules.values())), Cut.of(columns)
        layout = _layout(stored_as, heights, len(across))
        whole = _layout(stored_as, [Cut.of(rows.whole) for rows in heights], across.whole)

        def add(part: Part, sides: Callable[[Layout], tuple[int, int]], dtype: torch.dtype, role: Role) -> Tensor:
            def sources() -> list[list[Source]]:
                return [[each.source(part, stored_as, layout, across) for each in stored] for stored in layouts()]

            shape = (len(stack.entries), *sides(layout)) if stack else sides(layout)
            tensor = self._take(shape, dtype, in_host=bool(stack and stack.in_host))
            piece = math.prod(sides(whole))
            if part is stored_as.values and part.by_rows:
                piece = min(piece, MOST_READ)
            self.parameters.append(Parameter(tensor, role, sources, piece))
            return tensor

        value_type = {"plain": self.dtype, "fp8": FP8, "int4": torch.uint8}[layout.kind]
        scale_type = torch.float32 if layout.kind == "fp8" else self.dtype
        matrix = Matrix(
            layout,
            add(stored_as.values, lambda layout: (layout.rows, layout.pitch), value_type, role),
            add(stored_as.scales, _by_group, scale_type, "scale") if stored_as.scales else None,
            add(stored_as.zeros, _by_group, torch.uint8, "zero") if stored_as.zeros else None,
        )
        native.place(matrix, parts=len(modules) if stack else 1)
        return matrix

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype, *, in_host: bool = False) -> Tensor:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise BadInputError(f"The config's sizes call for a tensor of {list(shape)}, which no model has.")
        return self.arena.take("experts" if in_host else "weights", shape, dtype)


def _layout(stored_as: WeightFormat, heights: Sequence[Cut], columns: int) -> Layout:
    """No block of scales may straddle a join between two matrices, or a cut between two ranks."""
    height, group = stored_as.block
    edges = [*(rows.whole for rows in heights[:-1]), *(rows.grain for rows in heights)]
    scale_rows = 1 if height == WHOLE else math.gcd(height, *edges)
    return Layout(stored_as.kind, sum(map(len, heights)), columns, scale_rows, group if group < columns else WHOLE)


def _by_group(layout: Layout) -> tuple[int, int]:
    return layout.groups, layout.scale_pitch


def _runs(modules: Modules) -> Iterator[tuple[str, int, Cut]]:
    """Each name, where the rank's rows of it start, and those rows."""
    cuts = list(map(Cut.of, modules.values()))
    return zip(modules, accumulate(map(len, cuts), initial=0), cuts, strict=False)


def _fused_runs(runs: Sequence[tuple[str, int, Cut]]) -> list[tuple[int, Cut]]:
    """The same rows, in one tensor that has all the modules. If they are all of it, one read does."""
    *starts, total = accumulate((rows.whole for *_, rows in runs), initial=0)
    if sum(len(rows) for *_, rows in runs) == total:
        return [(0, Cut.of(total))]
    return [
        (first, Cut(total, range(start + rows.own.start, start + rows.own.stop)))
        for start, (_, first, rows) in zip(starts, runs, strict=True)
    ]
