"""How a weight matrix is stored, described once for the loader, the planner and the kernels."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]

ITEM_SIZE: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Part:
    """One of the tensors that store a matrix: its values, or a quantised format's scales."""

    suffix: str  # follows the module's name in a checkpoint
    dtype: DType
    block: tuple[int, int] = (1, 1)  # the matrix's rows and columns that one element stands for

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block[0]), -(-columns // self.block[1])


@dataclass(frozen=True)
class WeightFormat:
    """A matrix can be joined to another, or split, only at a multiple of every part's block."""

    name: str
    parts: tuple[Part, ...]

    @classmethod
    def unquantised(cls, dtype: DType) -> "WeightFormat":
        return cls(dtype, (Part("weight", dtype),))
