"""A weight format describes how a checkpoint stores a matrix, and names the codec that it is loaded into."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from snugllm.spec.sizes import ceil_div

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]
CacheType: TypeAlias = Literal[DType, "float8_e4m3fn"]

PartName: TypeAlias = Literal["values", "scales", "extras"]
"""A matrix has up to three tensors, in a checkpoint and in memory. Its codec says what they hold."""

DTYPES: tuple[DType, ...] = ("bfloat16", "float16", "float32")
ITEM_SIZE: dict[CacheType, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1}
FLOATS = ("BF16", "F16", "F32")  # as safetensors names them

WHOLE = 2**30
"""As a block's side, this means all of a matrix's rows, or all of its columns."""

_NIBBLES_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_NIBBLES = (0, 2, 4, 6, 1, 3, 5, 7)
_FP8_METHODS = ("fp8", "compressed")
_INT4_METHODS = ("awq", "gptq", "marlin", "wna16", "compressed")


@dataclass(frozen=True)
class Part:
    """A part is one of the tensors that a checkpoint stores a matrix in."""

    suffix: str  # in place of "weight" in the name
    dtypes: tuple[str, ...]
    block: tuple[int, int] = (1, 1)  # the matrix's rows and columns that one element stands for
    transposed: bool = False
    nibble_rows: tuple[int, ...] = ()  # where a 32-bit word packs eight rows: the row of each nibble
    any_vector: bool = False  # whether it may be one number, or one a row, in any shape

    @property
    def by_rows(self) -> bool:
        """Tell whether each of its rows is one of the matrix's."""
        return self.block[0] == 1 and not self.transposed

    def name(self, weight: str) -> str:
        """Return its name, given the one that the matrix has when it is not quantised. A stack's may lack "weight"."""
        if self.suffix.startswith("weight"):
            return weight + self.suffix.removeprefix("weight")
        return weight.removesuffix("weight") + self.suffix

    def shapes(self, *, rows: int, columns: int) -> list[tuple[int, ...]]:
        """Return the shapes that it may have in a matrix of this size, the usual one first."""
        height = ceil_div(rows, self.block[0])
        width = ceil_div(columns, self.block[1])
        usual = (width, height) if self.transposed else (height, width)
        if self.any_vector:
            return [usual, (rows, 1), (rows,), (1, 1), (1,), ()]
        return [usual]

    def window(self, *, rows: range, columns: range) -> tuple[range, range]:
        """Return its rows and columns that hold these of the matrix."""
        height, width = self.block
        down = range(rows.start // height, ceil_div(rows.stop, height))
        across = range(columns.start // width, ceil_div(columns.stop, width))
        return (across, down) if self.transposed else (down, across)


@dataclass(frozen=True)
class WeightFormat:
    """Each of a format's parts fills the tensor of the same name in its codec."""

    name: str
    kind: str  # the codec's key in `kernels.codecs.CODECS`
    values: Part
    scales: Part | None = None
    extras: Part | None = None
    zero_offset: int = 0  # added to each stored zero point
    symmetric: bool = False  # whether the config says that stored zero points stand for 8
    methods: tuple[str, ...] = ()  # words by which other engines' --quantization may ask for it

    @property
    def named_parts(self) -> Mapping[PartName, Part]:
        parts: dict[PartName, Part | None] = {"values": self.values, "scales": self.scales, "extras": self.extras}
        return {name: part for name, part in parts.items() if part}

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(self.named_parts.values())

    @property
    def block(self) -> tuple[int, int]:
        """This many rows and columns share a scale."""
        return self.scales.block if self.scales else (1, WHOLE)


PLAIN = WeightFormat(name="unquantised", kind="plain", values=Part("weight", FLOATS))


def fp8(block: tuple[int, int], scale_suffix: str) -> WeightFormat:
    """Describe fp8 with a scale for each block. The scale multiplies, even where its name says inverse."""
    unblocked = {(1, WHOLE): "fp8 per channel", (WHOLE, WHOLE): "fp8 per tensor"}
    return WeightFormat(
        name=unblocked.get(block, f"fp8 in {block[0]}x{block[1]} blocks"),
        kind="fp8",
        values=Part("weight", ("F8_E4M3",)),
        # Without blocks, writers differ in the scales' shape, even from their config.
        scales=Part(scale_suffix, (*FLOATS, "F8_E8M0"), block, any_vector=block in unblocked),
        methods=_FP8_METHODS,
    )


def packed_int4(group: int, *, symmetric: bool) -> WeightFormat:
    """Describe the `pack-quantized` format of compressed-tensors."""
    zeros = Part("weight_zero_point", ("I32",), (8, group), nibble_rows=_NIBBLES_IN_ORDER)
    return WeightFormat(
        name="int4",
        kind="int4",
        values=Part("weight_packed", ("I32",), (1, 8)),
        scales=Part("weight_scale", FLOATS, (1, group)),
        extras=None if symmetric else zeros,
        methods=_INT4_METHODS,
    )


def gptq(group: int, *, zero_offset: int, symmetric: bool = False) -> WeightFormat:
    return WeightFormat(
        name="GPTQ int4",
        kind="int4",
        values=Part("qweight", ("I32",), (1, 8), transposed=True),
        scales=Part("scales", FLOATS, (1, group), transposed=True),
        extras=Part("qzeros", ("I32",), (8, group), transposed=True, nibble_rows=_NIBBLES_IN_ORDER),
        zero_offset=zero_offset,
        symmetric=symmetric,
        methods=_INT4_METHODS,
    )


def awq(group: int) -> WeightFormat:
    return WeightFormat(
        name="AWQ int4",
        kind="int4",
        values=Part("qweight", ("I32",), (8, 1), transposed=True, nibble_rows=_AWQ_NIBBLES),
        scales=Part("scales", FLOATS, (1, group), transposed=True),
        extras=Part("qzeros", ("I32",), (8, group), transposed=True, nibble_rows=_AWQ_NIBBLES),
        methods=_INT4_METHODS,
    )
