"""Bytes that are only copied go fastest as wide integers, whatever their own type."""

import math

import torch

_WORDS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


def widest_word(*sizes: int, limit: torch.dtype = torch.int64) -> torch.dtype:
    """Return the widest integer type, up to `limit`, of which each of these counts of bytes holds a whole number."""
    return _WORDS[math.gcd(limit.itemsize, *sizes)]
