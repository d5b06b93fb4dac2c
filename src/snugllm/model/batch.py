"""A batch is what every block knows of the step that it is computing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.collective import Group, SumOverRanks
from snugllm.kernels.operation import Run
from snugllm.model.inputs import Inputs
from snugllm.spec.step import Bucket, StepShape

if TYPE_CHECKING:
    from snugllm.model.experts.host import HostExperts


class OnHost(Protocol):
    """Call `work(shape, *tensors)` on the host in every step. A CUDA graph is *cut* in two around that call.

    The work gets the step's true shape. It writes its results into `tensors`, and must reach no other tensor that
    lasts only for the step, since a graph keeps the work and would keep that tensor too.
    """

    def __call__(self, work: Callable[..., None], /, *tensors: Tensor) -> None: ...


def at_once(*shapes: StepShape) -> OnHost:
    """Return the `OnHost` of a pass that is not being captured. It does the work once for each of these shapes."""

    def on_host(work: Callable[..., None], /, *tensors: Tensor) -> None:
        for shape in shapes:
            work(shape, *tensors)

    return on_host


@dataclass(frozen=True)
class Batch:
    """Blocks may branch on `bucket`, but never on a tensor's value: tracing and CUDA graphs both forbid it.

    The rows of padding may hold anything, NaN included, so nothing may flow from them to other rows or to a store.
    """

    run: Run
    bucket: Bucket
    on_host: OnHost
    inputs: Inputs[Tensor]  # as many entries as the bucket has tokens and rows
    table: PageTable
    ranks: int = 1
    group: Group | None = None  # The planner traces without one.
    host_experts: "HostExperts | None" = None
    keeps_choice: bool = False  # whether sparse attention reads the keys that the pass before this one chose

    def sum_over_ranks(self, part: Tensor) -> Tensor:
        """Add up the ranks' parts in place. Every rank must do so, at the same point of the step."""
        if self.ranks == 1:
            return part
        return self.run(SumOverRanks(part, self.group))
