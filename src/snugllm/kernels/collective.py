"""Adding up the ranks' parts of a result."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from snugllm.kernels.backend import TORCH_ANYWHERE
from snugllm.kernels.operation import Operation


class Group(Protocol):
    def sum(self, part: Tensor) -> None: ...


@dataclass
class SumOverRanks(Operation[Tensor]):
    """In place. The library's own buffers are an allowance in the ledger."""

    part: Tensor
    group: Group | None = None  # The dispatcher fills it in.

    backends = (TORCH_ANYWHERE,)

    def output(self) -> Tensor:
        return self.part

    def reference(self, out: Tensor) -> None:
        assert self.group, "A rank runs only with the others"
        self.group.sum(out)

    def reference_scratch(self) -> int:
        return 0
