"""A weight format describes how a checkpoint stores a matrix, and names the codec that it is loaded into."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from snugllm.spec.sizes import ceil_div

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]
CacheType: TypeAlias = Literal[DType, "float8_e4m3fn"]

PartName: TypeAlias = Literal["values", "scales", "extras"]
"""A matrix has up to three tensors, in a checkpoint and in memory. Its codec says what they hold."""

Conversion: TypeAlias = Literal["signed nibbles", "reciprocal", "from ue8m0", "to ue8m0", "e4m3 bits"]
"""A part may need one of these on its way to the codec. `model/weights/conversions.py` defines them."""

DTYPES: tuple[DType, ...] = ("bfloat16", "float16", "float32")
FLOATS = ("BF16", "F16", "F32")  # as safetensors names them

WHOLE = 2**30
"""As a block's side, this means all of a matrix's rows, or all of its columns."""

_NIBBLES_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_NIBBLES = (0, 2, 4, 6, 1, 3, 5, 7)
_UE8M0 = (*FLOATS, "F8_E8M0", "U8")  # Writers store a power of two in any of these.
_FP8_METHODS = ("fp8", "compressed", "modelopt")
_FP4_METHODS = ("fp4", "marlin", "compressed", "modelopt")
_INT4_METHODS = ("awq", "gptq", "marlin", "wna16", "compressed", "round", "inc")


@dataclass(frozen=True)
class Part:
    """A part is one of the tensors that a checkpoint stores a matrix in."""

    suffix: str  # in place of "weight" in the name
    dtypes: tuple[str, ...]
    block: tuple[int, int] = (1, 1)  # the matrix's rows and columns that one element stands for
    transposed: bool = False
    nibble_rows: tuple[int, ...] = ()  # where a 32-bit word packs eight rows: the row of each nibble
    any_vector: bool = False  # whether it may be one number, or one a row, in any shape
    keeps_block_axes: bool = False  # whether each dimension may be followed by one of size 1
    run: int | None = None  # If given, a row is cut into runs of this many elements, along one more dimension.
    conversion: Conversion | None = None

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
        if self.run:
            return [(height, width // self.run, self.run)]
        if self.any_vector:
            return [usual, (rows, 1), (rows,), (1, 1), (1,), ()]
        if self.keeps_block_axes:
            return [usual, (height, 1, width, 1)]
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
    whole_groups: bool = False  # whether a row must end where a group does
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

    @property
    def grain(self) -> int:
        """A run of this many columns holds whole words and whole groups."""
        return math.lcm(*(part.block[1] for part in self.parts if part.block[1] != WHOLE))


@dataclass(frozen=True, kw_only=True)
class GgufFormat(WeightFormat):
    """GGUF stores a matrix as one tensor of blocks, which fills all the tensors of its codec."""

    group: int  # columns that share a scale
    block_columns: int

    @property
    def block(self) -> tuple[int, int]:
        return 1, self.group

    @property
    def grain(self) -> int:
        return self.block_columns


PLAIN = WeightFormat(name="unquantised", kind="plain", values=Part("weight", FLOATS))

DECODED = WeightFormat(name="GGUF decoded on loading", kind="plain", values=PLAIN.values)
"""Matrices that must be joined, and that have different types of blocks, are held in the model's type."""

FP8_ON_LOADING = WeightFormat(name="fp8 per channel, quantised on loading", kind="fp8", values=PLAIN.values)
"""A row's scale depends on that row alone, so the weights are the same however ranks split them."""


def _gguf(group: int, block_columns: int, *types: str) -> dict[str, GgufFormat]:
    return {
        name: GgufFormat(
            name=f"GGUF {name}",
            kind=name.lower(),
            values=Part("weight", (name,)),
            group=group,
            block_columns=block_columns,
            whole_groups=True,
        )
        for name in types
    }


GGUF_FORMATS = (
    _gguf(32, 32, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4")
    | _gguf(16, 256, "Q2_K", "Q3_K", "Q6_K")
    | _gguf(32, 256, "Q4_K", "Q5_K", "IQ4_XS")
    | _gguf(256, 256, "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
)
"""These are the formats of GGUF's quantised types, by GGUF's names for them."""


def fp8(block: tuple[int, int], scale_suffix: str) -> WeightFormat:
    """Describe fp8 with a scale for each block. The scale multiplies, even where its name says inverse."""
    unblocked = {(1, WHOLE): "fp8 per channel", (WHOLE, WHOLE): "fp8 per tensor"}
    scales = Part(
        scale_suffix,
        (*FLOATS, "F8_E8M0") if block in unblocked else _UE8M0,
        block,
        any_vector=block in unblocked,  # Without blocks, writers differ in the shape, even from their config.
        keeps_block_axes=True,
        conversion="from ue8m0",
    )
    return WeightFormat(
        name=unblocked.get(block, f"fp8 in {block[0]}x{block[1]} blocks"),
        kind="fp8",
        values=Part("weight", ("F8_E4M3",)),
        scales=scales,
        methods=_FP8_METHODS,
    )


def mxfp8(scale_suffix: str) -> WeightFormat:
    return WeightFormat(
        name="MXFP8",
        kind="mxfp8",
        values=Part("weight", ("F8_E4M3",)),
        scales=Part(scale_suffix, _UE8M0, (1, 32), conversion="to ue8m0"),
        whole_groups=True,
        methods=_FP8_METHODS,
    )


def mxfp4(value_suffix: str) -> WeightFormat:
    return WeightFormat(
        name="MXFP4",
        kind="mxfp4",
        values=Part(value_suffix, ("U8",), (1, 2)),
        scales=Part("weight_scale", _UE8M0, (1, 32), conversion="to ue8m0"),
        whole_groups=True,
        methods=_FP4_METHODS,
    )


def _nvfp4(value_suffix: str, global_suffix: str, conversion: Conversion | None) -> WeightFormat:
    return WeightFormat(
        name="NVFP4",
        kind="nvfp4",
        values=Part(value_suffix, ("U8",), (1, 2)),
        scales=Part("weight_scale", ("F8_E4M3",), (1, 16), conversion="e4m3 bits"),
        extras=Part(global_suffix, FLOATS, (WHOLE, WHOLE), any_vector=True, conversion=conversion),
        whole_groups=True,
        methods=_FP4_METHODS,
    )


PACKED_MXFP4 = mxfp4("weight_packed")
GPT_OSS_MXFP4 = replace(
    PACKED_MXFP4,
    values=Part("weight_blocks", ("U8",), (1, 2), run=16),
    scales=Part("weight_scales", ("U8", "F8_E8M0"), (1, 32), conversion="to ue8m0"),
)
DEEPSEEK_MXFP4 = replace(
    PACKED_MXFP4,
    values=Part("weight", ("I8", "U8"), (1, 2)),
    scales=Part("scale", _UE8M0, (1, 32), conversion="to ue8m0"),
    methods=_FP4_METHODS + _FP8_METHODS,
)
PACKED_NVFP4 = _nvfp4("weight_packed", "weight_global_scale", "reciprocal")
"""The global scale of compressed-tensors divides, and ModelOpt's multiplies."""
MODELOPT_NVFP4 = _nvfp4("weight", "weight_scale_2", None)


def w4afp8(group: int) -> WeightFormat:
    """Describe the experts of a W4AFP8 checkpoint, whose nibbles are in two's complement."""
    return WeightFormat(
        name="W4AFP8 int4",
        kind="int4",
        values=Part("weight", ("I8", "U8"), (1, 2), conversion="signed nibbles"),
        scales=Part("weight_scale_inv", FLOATS, (1, group)),
        whole_groups=True,
        methods=("w4afp8", "modelopt"),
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
