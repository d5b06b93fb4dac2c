"""Hints are what the planner must know of a block, and cannot see by running it on one step."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Hints:
    step_sizes: frozenset[int] = frozenset()  # It computes steps of up to so many tokens one way, and larger another.
    prompts_in_graphs: bool = True  # whether a CUDA graph can hold a step that has prompts
    most_graphed_pages: int | None = None  # of a step's long spans, beyond which it is faster without a graph
    warnings: frozenset[str] = frozenset()  # for the plan's notes

    @classmethod
    def merged(cls, hints: Iterable["Hints"]) -> "Hints":
        """Return the hints that satisfy all of these."""
        distinct = set(hints)
        page_limits = [each.most_graphed_pages for each in distinct if each.most_graphed_pages is not None]
        return cls(
            step_sizes=frozenset(size for each in distinct for size in each.step_sizes),
            prompts_in_graphs=all(each.prompts_in_graphs for each in distinct),
            most_graphed_pages=min(page_limits, default=None),
            warnings=frozenset(warning for each in distinct for warning in each.warnings),
        )
