"""This says how a router chooses experts."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class RouterSpec:
    top_k: int
    renormalise: bool  # whether the chosen experts' scores are scaled to sum to 1
    scale: float = 1.0  # and then by this
    scoring: Scoring = "softmax"  # The others come with a correction bias.
    groups: int = 1
    top_groups: int = 1  # Experts come from this many groups, ranked by their best softmax or two best other scores.

    @property
    def is_softmax(self) -> bool:
        return self.scoring == "softmax"
