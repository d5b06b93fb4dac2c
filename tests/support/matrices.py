"""This makes random matrices of each kind, as they sit in memory."""

import torch

from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.fp8 import FP8
from snugllm.spec.formats import WHOLE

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


def matrix(kind, dtype, rows, columns, stack=()):
    """Return a matrix whose matmul keeps its input's scale. Its scales differ by a factor of up to four."""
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
