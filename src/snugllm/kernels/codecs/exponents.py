"""The scale of an MX format is one byte, e8m0, which stands for 2**(byte - 127)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_BIAS = 127


def powers_of_two(exponents: Tensor) -> Tensor:
    """Return the scales that some bytes stand for, in float32."""
    return exponents.view(torch.float8_e8m0fnu).float()


def nearest_exponent(scale: float) -> int:
    return round(math.log2(scale)) + _BIAS


@triton.jit
def decode_exponents(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """This is `decode_factors`. The least scale, which writers give to groups of zeros, becomes 0."""
    return (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True), 0.0
