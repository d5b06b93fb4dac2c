"""This operation adds up the ranks' parts of a result."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from snugllm.kernels.backend import TORCH_ANYWHERE
from snugllm.kernels.operation import Operation


class Group(Protocol):
    def sum(self, part: Tensor) -> None:
        """Replace each rank's part with the sum of all."""


@dataclass
class SumOverRanks(Operation[Tensor]):
    """The sum is made in place. The library's own buffers are an allowance in the ledger."""

    part: Tensor
    group: Group | None  # The planner has none, and computes nothing.

    backends = (TORCH_ANYWHERE,)

    def output(self) -> Tensor:
        return self.part

    def reference(self, out: Tensor) -> None:
        assert self.group, "A rank runs only with the others"
        self.group.sum(out)

    def reference_scratch(self) -> int:
        return 0
