"""This is what the kernels, the loader and the planner may ask of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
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

    native_id: ClassVar[int | None] = None
    """This is its `Codec` in csrc/arguments.h. Without one, torch does its work on the CPU."""

    weights_per_element: ClassVar[float] = 1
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

    decode_values: ClassVar[Any] = None
    """The Triton function `decode_values(stored)` returns loaded values in float32, before their scales.

    The GEMV kernels take a codec that has one. A weight must then be one element, times its scale if it has any.
    """

    decode_word: ClassVar[Any] = None
    """The Triton function `decode_word(words, x, PLACE)` multiplies the PLACE-th of the 8 codes in each int32 by `x`.

    It returns two float32 factors, one made of `words` and one of `x`, whose product is that times `word_unit`. The
    GEMV kernels take a codec that has one. A weight must then be its code, less its zero point, times its scale.
    """

    word_unit: ClassVar[float] = 1.0
    usual_zero: ClassVar[float] = 0.0
    """This is the zero point of a matrix that has no `extras`. Otherwise they are its zero points."""

    @property
    def chunk(self) -> int:
        """A thread of a GEMV takes this many neighbouring weights in one load."""
        return 8 if self.decode_word is None else 32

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

    def adapt(self, values: Tensor, gpu: Gpu) -> None:  # noqa: B027 (most codecs have nothing to do)
        """Change values in place, as they are loaded, if this GPU would misread them."""
