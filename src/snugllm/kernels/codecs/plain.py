"""Plain weights are not quantised: they are stored in the model's own type."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.loads import load_columns
from snugllm.spec.formats import PartName

if TYPE_CHECKING:
    from snugllm.kernels.codecs.matrix import Layout, Matrix


class PlainCodec(Codec):
    needs_decoding = False

    def tensors(self, layout: "Layout") -> Mapping[PartName, TensorSpec]:
        return {"values": TensorSpec((layout.rows, layout.columns))}

    def decode(self, matrix: "Matrix", rows: range) -> Tensor:
        return matrix.values[rows.start : rows.stop].float()

    def decoding_scratch(self, layout: "Layout", rows: int) -> int:
        return 4 * rows * layout.columns

    def fill_dummy(self, part: PartName, tensor: Tensor, *, deviation: float, generator: torch.Generator) -> None:
        tensor.normal_(0, deviation, generator=generator)

    @staticmethod
    @triton.jit
    def decode_tile(
        values: tl.tensor,
        scales: tl.tensor,
        extras: tl.tensor,
        row: tl.tensor,
        first: int,
        dtype: tl.constexpr,
        LAYOUT: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> tl.tensor:
        rows = values + row.to(tl.int64) * LAYOUT.pitch
        return load_columns(rows, first, LAYOUT.pitch, BLOCK_K)

    @staticmethod
    @triton.jit
    def decode_values(stored: tl.tensor) -> tl.tensor:
        return stored.to(tl.float32)
