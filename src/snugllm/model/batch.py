"""A batch is what every block knows of the step that it is computing."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.collective import Group, SumOverRanks
from snugllm.kernels.operation import Run
from snugllm.model.experts.host import HostExperts
from snugllm.model.inputs import Inputs
from snugllm.spec.step import StepShape


@dataclass(frozen=True)
class Batch:
    """Blocks may branch on `shape`, but never on a tensor's value: tracing and CUDA graphs both forbid it."""

    run: Run
    shape: StepShape
    inputs: Inputs[Tensor]  # cut to the shape's tokens and spans
    table: PageTable
    ranks: int = 1
    group: Group | None = None  # The planner traces without one.
    host_experts: HostExperts | None = None

    def sum_over_ranks(self, part: Tensor) -> Tensor:
        """Add up the ranks' parts in place. Every rank must do so, at the same point of the step."""
        if self.ranks == 1:
            return part
        return self.run(SumOverRanks(part, self.group))
