"""This says how a router chooses experts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterSpec:
    top_k: int
    renormalise: bool  # whether the chosen experts' scores are scaled to sum to 1
    scale: float = 1.0  # and then by this
    sigmoid: bool = False  # Else scores are a softmax. Sigmoids come with a correction bias.
    groups: int = 1
    top_groups: int = 1  # Experts come from this many groups, ranked by their best softmax or two best sigmoids.
