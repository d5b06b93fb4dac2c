"""A codec that Snug does not have, after the pattern of NVFP4, with the checkpoint format that converts to it.

A weight is a 4-bit float, times a power of two for its group of 16, times a float32 for its row. Bytes hold both the
values and the scales, so it would be misread by any code that told a format by a dtype.
"""

import torch
import triton
import triton.language as tl

from snugllm.kernels.codecs.codec import Codec, TensorSpec
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.scales import (
    grouped_scratch,
    join_groups,
    load_group_scales,
    scales_of_rows,
    split_groups,
    spread,
)
from snugllm.spec.formats import WHOLE, Part, WeightFormat

GROUP = 16
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

TOY_FORMAT = WeightFormat(
    name="toy",
    kind="toy",
    values=Part("weight_nibbles", ("U8",), (1, 2)),
    scales=Part("weight_exponents", ("U8",), (1, GROUP)),
    extras=Part("weight_global_scale", ("F32",), (WHOLE, WHOLE), any_vector=True),
)


class ToyCodec(Codec):
    weights_per_element = 2

    def tensors(self, layout):
        return {
            "values": TensorSpec((layout.rows, layout.columns // 2), torch.uint8),
            "scales": TensorSpec((layout.groups, layout.rows), torch.uint8),
            "extras": TensorSpec((1, layout.rows), torch.float32),
        }

    def decode(self, matrix, rows):
        layout = matrix.layout
        packed = matrix.values[rows.start : rows.stop].int()
        weights = split_groups(LEVELS[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)], layout)
        weights *= scales_of_rows(matrix.scales, layout, rows).exp2() * scales_of_rows(matrix.extras, layout, rows)
        return join_groups(weights, layout)

    def decoding_scratch(self, layout, rows):
        return 3 * grouped_scratch(layout, rows)

    def fill_dummy(self, part, tensor, *, deviation, generator):
        if part == "values":
            tensor.random_(0, 256, generator=generator)
        elif part == "scales":
            tensor.fill_(0)
        else:
            tensor.fill_(deviation / LEVELS.std(correction=0))

    @staticmethod
    @triton.jit
    def decode_tile(
        values, scales, extras, row, first, dtype: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
    ):
        packed = load_columns(values + row.to(tl.int64) * LAYOUT.pitch, first // 2, LAYOUT.pitch, BLOCK_K // 2)
        nibbles = tl.join(packed & 15, packed >> 4).reshape(row.shape[0], BLOCK_K).to(tl.uint16)
        # Moved to their places in a float16, the fields give 2**-14 of the value.
        levels = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        exponents = spread(load_group_scales(scales, row, first, LAYOUT, BLOCK_K), BLOCK_K).to(tl.float32)
        return (levels * tl.exp2(exponents + 14) * tl.load(extras + row)[:, None]).to(dtype)


def write_toy(name, rows, columns):
    """Return a random matrix's tensors as a checkpoint stores them, and the weights that they stand for."""
    codes = torch.randint(16, (rows, columns))
    exponents = torch.randint(3, (rows, columns // GROUP))
    scale = (0.5 + torch.rand(())) / (8 * columns**0.5)
    stored = {
        f"{name}.weight_nibbles": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(),
        f"{name}.weight_exponents": exponents.byte(),
        f"{name}.weight_global_scale": scale,
    }
    return stored, LEVELS[codes] * 2.0 ** exponents.repeat_interleave(GROUP, dim=1) * scale
