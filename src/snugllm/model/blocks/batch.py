"""What every layer knows of the step that it is computing."""

from dataclasses import dataclass, field

from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.operation import Run
from snugllm.model.experts.host import HostExperts
from snugllm.model.libraries.chosen import LibraryKernels
from snugllm.spec.step import StepShape


@dataclass(frozen=True)
class Batch:
    """Layers may branch on `shape`, but never on a tensor's value: tracing and CUDA graphs both forbid it."""

    run: Run
    shape: StepShape
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] where each one's keys and values go in the cache
    visible: Tensor  # [tokens] how many keys each one attends to; 0 for padding
    first_pages: Tensor  # [tokens] where its span's pages start in the table
    table: PageTable
    chunk_pages: int  # the most that latent attention may expand at once
    host: HostExperts | None = None
    libraries: LibraryKernels = field(default_factory=LibraryKernels)
