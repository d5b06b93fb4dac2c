"""These functions read and write counts of bytes and of tokens as people do, and round them."""

import math
import re
from decimal import Decimal

from snugllm.spec.errors import BadInputError

KIB = 2**10
MIB = 2**20
GIB = 2**30
ALLOCATOR_UNIT = 512  # torch's allocator hands out multiples of this on a GPU.
ALIGNED_WORDS = 4  # Kernels are compiled for pointers that are aligned to 16 bytes, which is this many int32s.

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<suffix>i?b?)|b?)")
_COUNT = re.compile(r"(?P<whole>[+-]?\d+(?:_\d+)*)|(?P<number>\d+(?:\.\d+)?)(?P<unit>[kKmM])")
_COUNT_UNITS = {"k": 10**3, "m": 10**6, "K": KIB, "M": MIB}


def parse_count(text: str) -> int:
    """Read a whole number as vLLM does: `32K` is 32,768, and `32k` is 32,000."""
    match = _COUNT.fullmatch(text.strip())
    if match is None:
        raise ValueError("write a whole number, such as 32768, or 32K for the same.")
    if match["whole"]:
        return int(match["whole"])
    return int(Decimal(match["number"]) * _COUNT_UNITS[match["unit"]])


def parse_size(size: str | int) -> int:
    """Read `24GiB` or `24g` in powers of 1024, `24 GB` in powers of 1000, and a bare number as bytes."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None:
        raise BadInputError(f"{size!r} is not a size. Write it like 24GiB, 24 GB or 32760MiB.")
    number = float(match["number"])
    if match["prefix"] is None:
        return int(number)
    base = 1000 if match["suffix"] == "b" else 1024
    power = "kmgt".index(match["prefix"]) + 1
    return int(number * base**power)


def format_size(size: int) -> str:
    """Write a size in the largest binary unit that it fills, as in `1.5 GiB`."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size} B"


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def fewest_filling(size: int, block: int) -> int:
    """Return the fewest things of this size that together fill whole blocks."""
    return block // math.gcd(block, size)
