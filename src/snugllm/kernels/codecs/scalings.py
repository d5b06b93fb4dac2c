"""GGUF scales codes in four ways: with a float16 or with two levels of scales, and either with or without a minimum."""

from statistics import mean

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.planar import PlanarCodec
from snugllm.kernels.codecs.scales import random_signs
from snugllm.spec.formats import PartName


class ScaledCodec(PlanarCodec):
    """A weight is `d * (code - centre)`, and the scales hold the float16 `d`."""

    is_symmetric = True
    scales_dtype = torch.float16

    def scale(self, codes: Tensor, *parts: Tensor) -> None:
        (scales,) = parts
        codes.sub_(self.centre).mul_(scales.float())

    def fill_factors(self, part: PartName, tensor: Tensor, *, scale: float, generator: torch.Generator) -> None:
        random_signs(tensor.fill_(scale), generator)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        scale = scales.to(tl.float32)
        return scale, scale * -LAYOUT.codec.centre


class OffsetCodec(PlanarCodec):
    """A weight is `d * code + m`. Each int32 of the scales holds the float16 `d`, and above it `m`."""

    is_symmetric = False
    scales_dtype = torch.int32

    def scale(self, codes: Tensor, *parts: Tensor) -> None:
        scales, offsets = _split_pairs(*parts)
        codes.mul_(scales).add_(offsets)

    def fill_factors(self, part: PartName, tensor: Tensor, *, scale: float, generator: torch.Generator) -> None:
        tensor.fill_(_pair(scale, -scale * mean(self.codes)))

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        return _decode_pairs(scales)


class TwoLevelCodec(PlanarCodec):
    """A weight is `d * s * (code - centre)`. The scales hold the int8 `s`, and the extras the float16 `d`."""

    is_symmetric = True
    scales_dtype = torch.int8
    extras_dtype = torch.float16

    def scale(self, codes: Tensor, *parts: Tensor) -> None:
        steps, units = parts
        codes.sub_(self.centre).mul_(_times_units(steps, units.float()))

    def fill_factors(self, part: PartName, tensor: Tensor, *, scale: float, generator: torch.Generator) -> None:
        if part == "scales":
            random_signs(tensor.fill_(1), generator)
        else:
            tensor.fill_(scale)

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        scale = scales.to(tl.float32) * extras.to(tl.float32)
        return scale, scale * -LAYOUT.codec.centre


class TwoLevelOffsetCodec(PlanarCodec):
    """A weight is `d * s * code - dmin * m`.

    Each element of the scales holds `s` in its low half and `m` in its high one. Each int32 of the extras holds the
    float16 `d`, and above it `dmin`.
    """

    is_symmetric = False
    extras_dtype = torch.int32

    def __init__(self, low_bits: int, high_bits: int = 0, *, step_bits: int) -> None:
        super().__init__(low_bits, high_bits)
        self.step_bits = step_bits  # that `s` takes, and `m`
        self.scales_dtype = {4: torch.uint8, 8: torch.int16}[step_bits]

    def scale(self, codes: Tensor, *parts: Tensor) -> None:
        steps, pairs = parts
        scale_units, minimum_units = _split_pairs(pairs)
        codes.mul_(_times_units(steps & 2**self.step_bits - 1, scale_units))
        codes.sub_(_times_units(steps >> self.step_bits, minimum_units))

    def fill_factors(self, part: PartName, tensor: Tensor, *, scale: float, generator: torch.Generator) -> None:
        if part == "scales":
            tensor.fill_(2 | max(self.codes) << self.step_bits)
        else:
            tensor.fill_(_pair(scale / 2, scale / 2))

    @staticmethod
    @triton.jit
    def decode_factors(scales: tl.tensor, extras: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
        BITS: tl.constexpr = LAYOUT.codec.step_bits
        scale_unit, minimum_unit = _decode_pairs(extras)
        return (scales & 2**BITS - 1).to(tl.float32) * scale_unit, (scales >> BITS).to(tl.float32) * -minimum_unit


def _times_units(steps: Tensor, units: Tensor) -> Tensor:
    """Multiply the step of each group by the unit of its super-block."""
    return (steps.reshape(*units.shape[:2], -1) * units).view(len(steps), -1, 1)


def _pair(low: float, high: float) -> int:
    """Return the int32 that holds two float16."""
    return int(torch.tensor([low, high], dtype=torch.float16, device="cpu").view(torch.int32))


def _split_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two float16 of each int32, in float32."""
    low, high = (half.to(torch.int16).view(torch.float16).float() for half in (pairs, pairs >> 16))
    return low, high


@triton.jit
def _decode_pairs(pairs: tl.tensor) -> tl.tuple:
    """Return what `_split_pairs` does."""
    low = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    high = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low.to(tl.float32), high.to(tl.float32)
