"""Two recordings of a case are compared here. Differences that seem to have one cause get the same `cause`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tools.comparison.case import Kind
from tools.comparison.launches import Fields, launch_fields, pair_launches

Recording = dict[str, Any]


@dataclass(frozen=True)
class Difference:
    cause: str
    example: str = ""
    size: float = 0.0  # The largest of a cause is shown as its example.
    kernel: str | None = None


def failure(recording: Recording) -> str | None:
    """Return why there is no plan or logit in the recording."""
    for outcome in ("refused", "crashed"):
        if outcome in recording:
            return f"{outcome}: {recording[outcome]}"
    return None


def compare(kind: Kind, *, old: Recording, new: Recording) -> Iterator[Difference]:
    if "crashed" in new:
        yield Difference(f"CRASHES with {_without_numbers(new['crashed'])}")
    elif old == new:
        return
    elif failure(old) and failure(new):
        yield Difference("is refused in other words", example=f"{failure(old)} -> {failure(new)}")
    elif failure(old):
        yield Difference("is new", example=f"it was {failure(old)}")
    elif failure(new):
        yield Difference(f"IS REFUSED with {_without_numbers(new['refused'])}")
    elif kind == "logits":
        for phase in old:
            yield from _compare_logits(old=old[phase], new=new[phase], phase=phase)
    else:
        yield from _compare_values("plan", old=old | {"launches": None}, new=new | {"launches": None})
        yield from _compare_launches(old=old["launches"], new=new["launches"])


def _compare_logits(*, old: Recording, new: Recording, phase: str) -> Iterator[Difference]:
    if old["cached_tokens"] != new["cached_tokens"]:
        yield Difference("other tokens are cached", example=f"{old['cached_tokens']} -> {new['cached_tokens']}")
    if old["tokens"] != new["tokens"]:
        yield Difference("OTHER TOKENS are sampled", example=f"for {phase}")
    largest = 0.0
    for old_row, new_row in zip(old["logprobs"], new["logprobs"], strict=True):
        for token in old_row.keys() & new_row.keys():
            largest = max(largest, abs(old_row[token] - new_row[token]))
    if old["logprobs"] != new["logprobs"]:
        how_much = "by rounding" if largest < 1e-4 else "by MORE than float32's rounding"
        yield Difference(f"log-probabilities move {how_much}", example=f"{largest:.1e} for {phase}", size=largest)


def _compare_values(path: str, *, old: Any, new: Any) -> Iterator[Difference]:
    """Walk two pieces of JSON. A path has no index, so that the ranks' ledgers share their lines."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key not in old:
                yield Difference(f"{path}.{key} is added", example=_show(new[key]))
            elif key not in new:
                yield Difference(f"{path}.{key} is gone", example=_show(old[key]))
            else:
                yield from _compare_values(_join(path, key), old=old[key], new=new[key])
    elif path == "plan.warnings":
        yield from _compare_warnings(old=old, new=new)
    elif path in ("plan.ranks", "plan.problems") and len(old) == len(new):
        # The device's ledger is one of the ranks'.
        path = path.replace("ranks", "memory.device")
        for old_item, new_item in zip(old, new, strict=True):
            yield from _compare_values(path, old=old_item, new=new_item)
    else:
        yield _change(path, old=old, new=new)


def _compare_warnings(*, old: list[str], new: list[str]) -> Iterator[Difference]:
    old_by_wording = {_without_numbers(warning): warning for warning in old}
    new_by_wording = {_without_numbers(warning): warning for warning in new}
    for wording in old_by_wording | new_by_wording:
        if wording not in old_by_wording:
            yield Difference(f"warns: {wording}")
        elif wording not in new_by_wording:
            yield Difference(f"does not warn: {wording}")
        elif old_by_wording[wording] != new_by_wording[wording]:
            yield Difference("a warning has other numbers", example=new_by_wording[wording])


def _join(path: str, key: str) -> str:
    return path if key == "items" else f"{path}.{key}"


def _compare_launches(*, old: list[Recording], new: list[Recording]) -> Iterator[Difference]:
    old_fields = [launch_fields(launch) for launch in old]
    new_fields = [launch_fields(launch) for launch in new]
    for before, after in pair_launches(old=old_fields, new=new_fields):
        if before and after:
            yield from _compare_pair(old=before, new=after)
        elif after:
            yield Difference(f"a launch by {after['backend']} is added", kernel=after["kernel"])
        elif before:
            yield Difference(f"a launch by {before['backend']} is gone", kernel=before["kernel"])


def _compare_pair(*, old: Fields, new: Fields) -> Iterator[Difference]:
    kernel = new["kernel"]
    if old["kernel"] != kernel:
        yield Difference("a kernel is renamed", kernel=f"{old['kernel']} -> {kernel}")
    added = [name for name in new if name not in old]
    for name in old:
        if name in new:
            if name != "kernel" and old[name] != new[name]:
                change = _change(f"a launch's {name}", old=old[name], new=new[name])
                yield Difference(change.cause, example=change.example, size=change.size, kernel=kernel)
            continue
        same_value = [other for other in added if new[other] == old[name]]
        if same_value:
            added.remove(same_value[0])
            yield Difference(f"a launch's {name} is renamed {same_value[0]}", kernel=kernel)
        else:
            yield Difference(f"a launch loses {name}", example=_show(old[name]), kernel=kernel)
    for name in added:
        yield Difference(f"a launch gains {name}", example=_show(new[name]), kernel=kernel)


def _change(subject: str, *, old: Any, new: Any) -> Difference:
    example = f"{_show(old)} -> {_show(new)}"
    if type(old) not in (int, float) or type(new) not in (int, float):
        return Difference(f"{subject} changes", example=example)
    share = (new - old) / old if old else math.inf
    verb = "grows" if new > old else "shrinks"
    return Difference(f"{subject} {verb}", example=f"{example} ({share:+.2%})", size=abs(share))


def _show(value: Any) -> str:
    if type(value) is int:
        return f"{value:,}"
    return str(value)


def _without_numbers(message: str) -> str:
    return re.sub(r"\b\d[\d,.]*", "N", message)
