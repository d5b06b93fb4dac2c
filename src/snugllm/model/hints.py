"""Hints are what the planner must know of a block, and cannot see by running it on one step."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Hints:
    step_sizes: frozenset[int] = frozenset()  # It computes buckets of up to so many tokens one way, and larger another.
    warnings: frozenset[str] = frozenset()  # for the plan's notes

    @classmethod
    def merged(cls, hints: Iterable["Hints"]) -> "Hints":
        """Return the hints that satisfy all of these."""
        distinct = set(hints)
        return cls(
            step_sizes=frozenset(size for each in distinct for size in each.step_sizes),
            warnings=frozenset(warning for each in distinct for warning in each.warnings),
        )
