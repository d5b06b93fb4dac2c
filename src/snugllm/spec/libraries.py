"""The attention that a plan gives to other people's kernels. Triton's have the rest."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Phase: TypeAlias = Literal["decode", "prefill"]


@dataclass(frozen=True)
class Libraries:
    decode: str | None = None
    prefill: str | None = None
    short_steps: bool = False  # whether `prefill` also takes the steps that would otherwise have a graph
    # FlashInfer's kernels and workspaces depend on these.
    hopper: bool = False
    multiprocessors: int = 0
