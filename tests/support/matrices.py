"""This makes random matrices of each kind, as they sit in memory."""

import math

import torch

from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.fp8 import FP8
from snugllm.spec.formats import WHOLE
from tests.support.blocks import GGUF_KINDS, block_width, random_blocks, unpacked

# Each case is a codec, the rows and columns that share a scale, and whether there are zero points.
KINDS = {
    "plain": ("plain", 1, WHOLE, False),
    "fp8-block": ("fp8", 128, 128, False),
    "fp8-small-block": ("fp8", 8, 32, False),
    "fp8-channel": ("fp8", 1, WHOLE, False),
    "int4": ("int4", 1, 32, False),
    "int4-zeros": ("int4", 1, 128, True),
    "int4-channel": ("int4", 1, WHOLE, True),
}

# These kinds take only columns that are a multiple of their number.
BLOCK_KINDS = {"nvfp4": 16, "mxfp8": 32} | {kind: block_width(kind) for kind in GGUF_KINDS}


def matrix(kind, dtype, rows, columns, stack=()):
    """Return a matrix whose matmul keeps its input's scale. Its scales differ by a factor of up to four."""
    if kind in BLOCK_KINDS:
        return _in_blocks(kind, rows, columns, stack)
    kind, scale_rows, group, has_zeros = KINDS[kind]
    layout = Layout(kind, rows, columns, scale_rows, group if group < columns else WHOLE)
    shape = (*stack, rows, layout.pitch)
    by_group = (*stack, layout.groups, layout.scale_pitch)
    if kind == "plain":
        return Matrix(layout, torch.empty(shape, dtype=dtype).normal_(0, columns**-0.5))
    values = torch.randint(256, shape, dtype=torch.uint8)
    scales = (0.4 + 1.2 * torch.rand(by_group)) * columns**-0.5
    if kind == "fp8":  # Every code but NaN and -0, which the loader removes for GPUs that read it as NaN.
        values.masked_fill_(values & 0x7F == 0x7F, 1).masked_fill_(values == 0x80, 0)
        return Matrix(layout, values.view(FP8), scales / 100)
    zeros = torch.randint(6, 10, by_group, dtype=torch.uint8) if has_zeros else None
    return Matrix(layout, values, (scales / 4.6).to(dtype), zeros)


def empty_matrix(kind, rows, columns, stack=()):
    """Return an unfilled matrix of one of `BLOCK_KINDS`."""
    layout = _layout_in_blocks(kind, rows, columns)
    return Matrix(layout, *(torch.empty(*stack, *spec.shape, dtype=spec.dtype) for spec in layout.tensors.values()))


def _layout_in_blocks(kind, rows, columns):
    group = GGUF_KINDS[kind][0] if kind in GGUF_KINDS else BLOCK_KINDS[kind]
    return Layout(kind, rows, columns, group=group if group < columns else WHOLE)


def _in_blocks(kind, rows, columns, stack):
    """Return a matrix, or a stack that is made of four matrices with their rows rotated."""
    if stack:
        (count,) = stack
        few = [_in_blocks(kind, rows, columns, ()) for _ in range(4)]
        order = torch.arange(rows)
        entries = [few[slot % 4].select(order.roll(slot)).parts for slot in range(max(1, count))]
        return Matrix(few[0].layout, *(torch.stack(parts)[:count] for parts in zip(*entries, strict=True)))
    if kind in GGUF_KINDS:
        made = unpacked(kind, random_blocks(kind, rows, columns, columns**-0.5), columns)
        return Matrix(made.layout, *(part.to(torch.get_default_device()) for part in made.parts))
    layout = _layout_in_blocks(kind, rows, columns)
    by_group = (layout.groups, rows)
    if kind == "mxfp8":
        exponents = 126 + round(math.log2(columns**-0.5 / 100)) + torch.randint(3, by_group)
        return Matrix(layout, matrix("fp8-channel", None, rows, columns).values, exponents.byte())
    values = layout.codec.pack(torch.randint(256, (rows, columns // 2), dtype=torch.uint8))
    factors = (0.4 + 1.2 * torch.rand(1, rows)) * columns**-0.5 / 300
    return Matrix(layout, values, torch.randint(0x7F, by_group, dtype=torch.uint8), factors)
