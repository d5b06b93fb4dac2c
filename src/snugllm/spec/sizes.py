"""Byte counts as people type and read them."""

import re

from snugllm.spec.errors import BadInputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)")


def parse_size(size: str | int) -> int:
    """Read `24GiB` or `24g` in powers of 1024, `24 GB` in powers of 1000, and a bare number as bytes."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None:
        raise BadInputError(f"{size!r} is not a size. Write it like 24GiB, 24 GB or 32760MiB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**power)


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size} B"


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit
