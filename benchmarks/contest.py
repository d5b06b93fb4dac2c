"""Timing every setting of every engine on one case, and keeping each engine's best that is right."""

import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

from results import SNUG, Row
from torch import Tensor

from snugllm.cli.bench.replays import microseconds


class Entry(NamedTuple):
    engine: str
    setting: str
    prepare: Callable[[], Callable[[], Tensor]]  # gives the work to time


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float().reshape(expected.shape) - expected).norm() / expected.norm())


def contest(row: Row, snug: Callable[[], Tensor], peers: Iterable[Entry], expected: Tensor, tolerance: float) -> Row:
    """`expected` is the float32 reference's. An entry that fails or errs by more than `tolerance` is left out."""
    ours = None
    for engine, setting, prepare in (Entry(SNUG, "as planned", lambda: snug), *peers):
        try:
            time, out = _replayed(prepare())
        except Exception:
            print(f"FAILED: {row.case}, {engine}, {setting}\n{traceback.format_exc(limit=-3)}")
            continue
        note = f"{setting}; error {(error := _error(out, expected.float())):.4f}"
        if engine == SNUG:
            ours = out.float()
        elif ours is not None:
            note += f", and {_error(out, ours):.4f} from Snug's"
        if not error <= tolerance:
            print(f"WRONG: {row.case}, {engine}, {time:.1f} µs, {note}")
        elif time < row.times.get(engine, float("inf")):
            row.times[engine], row.notes[engine] = time, note
    return row


def _replayed(work: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The output is the last replay's."""
    outputs = []
    return microseconds(lambda: outputs.append(work())), outputs[-1]
