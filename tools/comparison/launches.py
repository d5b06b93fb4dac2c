"""The launches of two plans are paired here, although their order, kernels and constants may have changed."""

import re
from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]


def launch_fields(launch: dict[str, Any]) -> Fields:
    """Return a launch of a plan's JSON with each of its sizes, and each entry of its tile, as a field."""
    fields = dict(launch)
    fields.pop("passed_over", None)
    for name, value in re.findall(r"(\w+)=(.*?)(?= \w+=|$)", fields.pop("sizes", "")):
        fields[f"sizes.{name}"] = value
    for name, value in fields.pop("tile", {}).items():
        fields[f"tile.{name}"] = value
    return fields


def pair_launches(*, old: list[Fields], new: list[Fields]) -> Iterator[tuple[Fields | None, Fields | None]]:
    """Yield the pairs, the most alike first, and then each launch that has no partner beside None."""
    old_kernels = {launch["kernel"] for launch in old}
    new_kernels = {launch["kernel"] for launch in new}
    candidates = []
    for i, before in enumerate(old):
        for j, after in enumerate(new):
            if before.get("size_class") != after.get("size_class"):
                continue
            names_changed = before["kernel"] not in new_kernels and after["kernel"] not in old_kernels
            if before["kernel"] == after["kernel"] or (names_changed and _has_same_values(before, after)):
                candidates.append((-_likeness(before, after), i, j))

    unpaired_old = dict(enumerate(old))
    unpaired_new = dict(enumerate(new))
    for _, i, j in sorted(candidates):
        if i in unpaired_old and j in unpaired_new:
            yield unpaired_old.pop(i), unpaired_new.pop(j)
    for before in unpaired_old.values():
        yield before, None
    for after in unpaired_new.values():
        yield None, after


def _has_same_values(one: Fields, other: Fields) -> bool:
    """Return whether two launches have the same sizes and tile, whatever those are called. A library's has neither."""
    values = _sizes_and_tile(one)
    return bool(values) and values == _sizes_and_tile(other)


def _sizes_and_tile(launch: Fields) -> list[str]:
    return sorted(str(value) for name, value in launch.items() if name.startswith(("sizes.", "tile.")))


def _likeness(one: Fields, other: Fields) -> float:
    """Return the share of fields that are equal."""
    equal = [name for name in one if name in other and one[name] == other[name]]
    return len(equal) / max(len(one), len(other))
