"""How a weight matrix is stored, described once for the loader, the planner and the kernels."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from snugllm.spec.sizes import ceil_div

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]
CacheType: TypeAlias = Literal[DType, "float8_e4m3fn"]
Kind: TypeAlias = Literal["plain", "fp8", "int4"]

DTYPES: tuple[DType, ...] = ("bfloat16", "float16", "float32")
ITEM_SIZE: dict[CacheType, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1}
FLOATS = ("BF16", "F16", "F32")  # as safetensors names them

WHOLE = 2**30
"""As a block's side: all of a matrix's rows, or all of its columns."""


@dataclass(frozen=True)
class Part:
    """One of the tensors that a checkpoint stores a matrix in."""

    suffix: str  # in place of "weight" in the name
    dtypes: tuple[str, ...]
    block: tuple[int, int] = (1, 1)  # the matrix's rows and columns that one element stands for
    transposed: bool = False

    @property
    def by_rows(self) -> bool:
        """Whether each of its rows is one of the matrix's."""
        return self.block[0] == 1 and not self.transposed

    def name(self, weight: str) -> str:
        """From the name that the matrix has when it is not quantised. A stack's may lack "weight"."""
        if self.suffix.startswith("weight"):
            return weight + self.suffix.removeprefix("weight")
        return weight.removesuffix("weight") + self.suffix

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = ceil_div(rows, self.block[0]), ceil_div(columns, self.block[1])
        return (width, height) if self.transposed else (height, width)

    def window(self, rows: range, columns: range) -> tuple[range, range]:
        """Its rows and columns that hold those of the matrix."""
        down, across = (
            range(own.start // side, ceil_div(own.stop, side))
            for own, side in zip((rows, columns), self.block, strict=True)
        )
        return (across, down) if self.transposed else (down, across)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `value * scale` in fp8, and `(value - zero) * scale` in int4, where zero is 8 unless stored."""

    name: str
    kind: Kind
    values: Part
    scales: Part | None = None
    zeros: Part | None = None
    nibble_rows: tuple[int, ...] = tuple(range(8))  # where a word packs eight rows: the row of each nibble
    zero_offset: int = 0  # added to a stored zero
    symmetric: bool = False  # whether the config says that stored zeros stand for 8

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in (self.values, self.scales, self.zeros) if part)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.scales.block if self.scales else (1, WHOLE)


PLAIN = WeightFormat("unquantised", "plain", Part("weight", FLOATS))


def fp8(block: tuple[int, int], scale_suffix: str) -> WeightFormat:
    """The scale multiplies, even where its name says inverse."""
    names = {(1, WHOLE): "fp8 per channel", (WHOLE, WHOLE): "fp8 per tensor"}
    name = names.get(block, f"fp8 in {block[0]}x{block[1]} blocks")
    return WeightFormat(name, "fp8", Part("weight", ("F8_E4M3",)), Part(scale_suffix, (*FLOATS, "F8_E8M0"), block))


def packed_int4(group: int, *, symmetric: bool) -> WeightFormat:
    """The `pack-quantized` format of compressed-tensors."""
    values, scales = Part("weight_packed", ("I32",), (1, 8)), Part("weight_scale", FLOATS, (1, group))
    zeros = None if symmetric else Part("weight_zero_point", ("I32",), (8, group))
    return WeightFormat("int4", "int4", values, scales, zeros)


def gptq(group: int, *, zero_offset: int, symmetric: bool = False) -> WeightFormat:
    values = Part("qweight", ("I32",), (1, 8), transposed=True)
    scales = Part("scales", FLOATS, (1, group), transposed=True)
    zeros = Part("qzeros", ("I32",), (8, group), transposed=True)
    return WeightFormat("GPTQ int4", "int4", values, scales, zeros, zero_offset=zero_offset, symmetric=symmetric)


def awq(group: int) -> WeightFormat:
    values = Part("qweight", ("I32",), (8, 1), transposed=True)
    return replace(gptq(group, zero_offset=0), name="AWQ int4", values=values, nibble_rows=(0, 2, 4, 6, 1, 3, 5, 7))
