"""These functions turn numbers as a checkpoint has them into numbers as a codec holds them."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugllm.kernels.fp8 import FP8
from snugllm.spec.formats import Conversion, PartName

_SIGN = 0x80  # of an e4m3 value
_COMPARED_ROWS = 256  # at a time, which spares a second copy
_LARGEST_FP8 = torch.finfo(FP8).max
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class UnreadableError(ValueError):
    """A tensor's values are not what its format allows. The message follows the tensor's name."""


def quantise_to_fp8(part: PartName, columns: range, rows: Tensor) -> Tensor:
    """Return the values of some columns of whole rows, or the rows' scales as `[1, rows]`."""
    largest = rows.abs().amax(dim=1, keepdim=True)
    scales = (largest.float() / _LARGEST_FP8).clamp_(min=_SMALLEST_SCALE)
    if not scales.isfinite().all():
        raise UnreadableError("has weights that are not finite, which fp8 cannot hold")
    if part == "scales":
        return scales.T
    values = rows[:, columns.start : columns.stop].to(torch.float32, copy=True)
    return values.div_(scales).clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(FP8)


def cache_scales_of(heads: range, stored: Tensor) -> Tensor:
    """Return the scales of some KV heads, given one for each head or one for all."""
    scales = stored.flatten().float()
    if not (scales.isfinite() & (scales > 0)).all():
        raise UnreadableError("has a scale for the KV cache that is not a positive number")
    return scales if len(scales) == 1 else scales[heads.start : heads.stop]


def checked_choices(among: int, stored: Tensor) -> Tensor:
    """Return rows that each list distinct numbers below `among`."""
    ordered = stored.sort(dim=1).values
    if ordered[:, 0].min() < 0 or ordered[:, -1].max() >= among or (ordered.diff(dim=1) == 0).any():
        raise UnreadableError(f"must list, for each token, different experts among the {among}")
    return stored


def checked_positive(stored: Tensor) -> Tensor:
    if stored.min() <= 0:
        raise UnreadableError("must hold positive numbers")
    return stored


def _offset_nibbles(stored: Tensor) -> Tensor:
    """Flipping the top bit of a nibble in two's complement adds 8 to it."""
    return stored.view(torch.uint8) ^ 0x88


def _reciprocal(stored: Tensor) -> Tensor:
    return stored.float().reciprocal()


def _from_ue8m0(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored


def _to_ue8m0(stored: Tensor) -> Tensor:
    if stored.itemsize == 1:
        return stored.view(torch.uint8)
    exponents = stored.to(torch.float8_e8m0fnu)
    runs = zip(exponents.split(_COMPARED_ROWS), stored.split(_COMPARED_ROWS), strict=True)
    if not all(torch.equal(rounded.to(stored.dtype), exact) for rounded, exact in runs):
        raise UnreadableError("has scales that are not powers of two, which its format calls for")
    return exponents.view(torch.uint8)


def _e4m3_bits(stored: Tensor) -> Tensor:
    bits = stored.view(torch.uint8)
    if bits.max() > _SIGN:
        raise UnreadableError("has negative scales, which its format does not allow")
    return bits & _SIGN - 1


CONVERSIONS: dict[Conversion, Callable[[Tensor], Tensor]] = {
    "signed nibbles": _offset_nibbles,
    "reciprocal": _reciprocal,
    "from ue8m0": _from_ue8m0,
    "to ue8m0": _to_ue8m0,
    "e4m3 bits": _e4m3_bits,
}
