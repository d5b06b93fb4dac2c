"""What every layer knows of the step that it is computing."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.operation import Run
from snugllm.kernels.paged_attention import PageTable
from snugllm.spec.step import StepShape


@dataclass(frozen=True)
class Batch:
    """Layers may branch on `shape`, but never on a tensor's value: tracing and CUDA graphs both forbid it."""

    run: Run
    shape: StepShape
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] where each one's keys and values go in the cache
    table: PageTable
