"""A model's parameters, and which of a checkpoint's tensors fill each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from snugllm.memory.arena import Arena, torch_dtype
from snugllm.spec.formats import DType, Part, WeightFormat

Role: TypeAlias = Literal["matrix", "bias", "norm", "embedding", "head", "router"]


class Source(NamedTuple):
    """A checkpoint's tensor, and the region of a parameter that it is copied to."""

    name: str
    shape: tuple[int, ...]
    region: tuple[int | slice, ...] = ()


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    role: Role
    layouts: Sequence[Sequence[Source]]  # the ways that checkpoints store it; each fills it whole


@dataclass(frozen=True)
class Matrix:
    format: WeightFormat
    parts: Mapping[str, Tensor]  # by suffix

    @property
    def values(self) -> Tensor:
        return self.parts[self.format.parts[0].suffix]


class Weights:
    """Layers take their parameters from here. `modules` maps names to rows, which are joined in order."""

    def __init__(self, arena: Arena, dtype: DType, weight_format: WeightFormat) -> None:
        self.arena = arena
        self.dtype = dtype
        self.parameters: list[Parameter] = []
        self._format = weight_format

    def plain(self, names: Sequence[str], shape: tuple[int, ...], role: Role) -> Tensor:
        """A tensor that is never quantised, stored under any one of `names`."""
        return self._add(shape, self.dtype, role, [[Source(name, shape)] for name in names])

    def joined(self, lengths: Mapping[str, int], role: Role) -> Tensor:
        """Vectors, end to end."""
        sources = [Source(name, (length,), (rows,)) for name, length, rows in _regions(lengths)]
        return self._add((sum(lengths.values()),), self.dtype, role, [sources])

    def matrix(self, modules: Mapping[str, int], columns: int) -> Matrix:
        parts = {}
        for part in self._format.parts:
            shape = part.shape(sum(modules.values()), columns)
            parts[part.suffix] = self._add(shape, part.dtype, "matrix", [_sources(part, modules, columns)])
        return Matrix(self._format, parts)

    def matrices(self, each: Sequence[Mapping[str, int]], columns: int, stacked: Sequence[str]) -> Matrix:
        """A stack of matrices, stored one by one, or whole under any one of the names in `stacked`."""
        parts = {}
        for part in self._format.parts:
            shape = (len(each), *part.shape(sum(each[0].values()), columns))
            singly = [s for i, modules in enumerate(each) for s in _sources(part, modules, columns, i)]
            whole = [[Source(name, shape)] for name in stacked]
            parts[part.suffix] = self._add(shape, part.dtype, "matrix", [*whole, singly])
        return Matrix(self._format, parts)

    def _add(self, shape: tuple[int, ...], dtype: DType, role: Role, layouts: list[list[Source]]) -> Tensor:
        tensor = self.arena.take("weights", shape, torch_dtype(dtype))
        self.parameters.append(Parameter(tensor, role, layouts))
        return tensor


def _sources(part: Part, modules: Mapping[str, int], columns: int, *index: int) -> list[Source]:
    shapes = {f"{name}.{part.suffix}": part.shape(rows, columns) for name, rows in modules.items()}
    lengths = {name: shape[0] for name, shape in shapes.items()}
    return [Source(name, shapes[name], (*index, rows)) for name, _, rows in _regions(lengths)]


def _regions(lengths: Mapping[str, int]) -> Iterator[tuple[str, int, slice]]:
    start = 0
    for name, length in lengths.items():
        yield name, length, slice(start, start + length)
        start += length
