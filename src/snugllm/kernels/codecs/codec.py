"""This is what the kernels, the loader and the planner may ask of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from snugllm.spec.formats import PartName
from snugllm.spec.machine import Gpu

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix


@dataclass(frozen=True)
class TensorSpec:
    """A tensor spec describes one of the tensors that a matrix has in memory."""

    shape: tuple[int, int]
    dtype: torch.dtype | None = None  # None for the model's type
    loading_bytes: int | None = None  # that a reader holds for an element; None for a float32 and the element itself


class Codec(ABC):
    """A codec lays a matrix out in up to three tensors, and decodes them on each backend.

    `values` has a row for each of the matrix's. `scales` and `extras` have a column for each `scale_rows` of them.
    What their elements mean is the codec's own affair, so no other code may conclude anything from their types.
    """

    weights_per_element: float = 1
    """An element of `values` holds this many weights."""

    needs_decoding: ClassVar[bool] = True
    """If this is false, `values` are the weights themselves, and cuBLAS and torch multiply them as they are."""

    suits_fp8_instructions: ClassVar[bool] = False
    """If this is true, a weight is an e4m3 value times a float32 scale, and the values go to those undecoded."""

    decode_tile: ClassVar[Any]
    """The Triton function `decode_tile(values, scales, extras, row, first, dtype, LAYOUT, BLOCK_K)` returns weights.

    They are those of the rows in `row`, in BLOCK_K columns from `first`, as `dtype`. Past the matrix's last column they
    may be anything finite. A tensor that the matrix lacks is None.
    """

    decodes_cheaply: bool = True
    """If this is false, decoding takes so many registers that a thread should have a smaller share of a tile."""

    gains_on_left: ClassVar[bool] = False
    """If this is true, experts take the way of `matmul/left.py` where the GPU has it."""

    decode_small_tile: ClassVar[Any] = None
    """This is a cheaper `decode_tile` for bfloat16, if there is one. Its weights are multiplied by `tile_unit`."""

    tile_unit: ClassVar[float] = 1.0

    # The GEMV kernels take a codec that has `decode_values` or `decode_word`. They sum codes times inputs, and then
    # apply `decode_factors`.

    decode_values: ClassVar[Any] = None
    """The Triton function `decode_values(stored)` returns loaded elements, which are one code each, in float32."""

    decode_word: ClassVar[Any] = None
    """The Triton function `decode_word(planes, x, PLACE, LAYOUT)` multiplies the PLACE-th of each 8 codes by `x`.

    `planes` holds int32 of 8 nibbles each: those of the low plane, and those of any high one. It returns two float32
    factors, one made of `planes` and one of `x`, whose product is the code times `x` times `word_unit`.
    """

    multiply_word: ClassVar[Any] = None
    """The Triton function `multiply_word(words, x)` sums what `decode_word` gives for all 8 places, if that is cheaper.

    It is used only in NVIDIA's instructions, and where the 8 tensors of `x` are bfloat16.
    """

    word_unit: ClassVar[float] = 1.0

    low_bits: int = 0
    high_bits: int = 0
    """A codec with `decode_word` has this many bits of each code in each plane of a row. See planes.py."""

    load_words: ClassVar[Any] = None
    """A codec without planes has the Triton function `load_words(rows, extras, column, LAYOUT)` in their place.

    It returns the two tensors of [lanes, 4] that `decode_word` takes, for the 32 weights from each lane's `column`.
    """

    decode_factors: ClassVar[Any] = None
    """The Triton function `decode_factors(scales, extras, LAYOUT)` returns a scale and an offset, in float32.

    It is given the elements that were loaded for some groups. A weight is its code times the scale, plus the offset.
    """

    has_offsets: ClassVar[bool] = False
    """If this is false, the offsets of `decode_factors` mean nothing."""

    @property
    def chunk(self) -> int:
        """A thread of a GEMV takes this many neighbouring weights in one load."""
        return 8 if self.decode_word is None else 32

    @property
    def codebook(self) -> Tensor | None:
        """If there is one, every matrix's `extras` hold this table, and no checkpoint does."""
        return None

    @cached_property
    def cache_key(self) -> str:
        """This covers all that kernels may read of the codec: the source of its Triton functions, and its settings."""
        members = [getattr(self, name) for name in dir(self) if name != "cache_key" and not name.startswith("_")]
        sources = [member.cache_key for member in members if hasattr(member, "cache_key")]
        settings = [member for member in members if isinstance(member, int | float)]
        return f"{sources}-{settings}"

    def extras_group(self, layout: "Layout") -> int:
        """Return how many of a row's columns share one element of `extras`."""
        return layout.group

    @abstractmethod
    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        """Describe the tensors of one matrix."""

    @abstractmethod
    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        """Return some rows in float32, which is the definition of the layout."""

    @abstractmethod
    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        """Return the bytes that `decode` holds at once for this many rows, its result included."""

    @abstractmethod
    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        """Fill one of a matrix's tensors, so that the weights are random and have about this standard deviation."""

    def pack(self, values: Tensor) -> Tensor:
        """Return values as the codec holds them, given them in the order that checkpoints have."""
        return values

    def adapt(self, values: Tensor, gpu: Gpu) -> None:  # noqa: B027 (most codecs have nothing to do)
        """Change values in place, as they are loaded, if this GPU would misread them."""
