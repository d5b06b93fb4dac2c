"""What every library's kernel declares, and how an operation is handed to one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.backend import Backend, Target
from snugllm.kernels.operation import Operation, Out
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec
from snugllm.spec.step import StepShape


class HostTable(NamedTuple):
    """The host's copy of these of a step's inputs."""

    query_starts: Tensor
    page_starts: Tensor
    lengths: Tensor
    visible: Tensor
    first_pages: Tensor


class HeadSizes(NamedTuple):
    """Of keys and values as prefill has them. Latent attention's are expanded."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, spec: AttentionSpec | LatentSpec) -> "HeadSizes":
        if isinstance(spec, LatentSpec):
            return cls(spec.heads, spec.heads, spec.nope_dim + spec.rope.width, spec.value_dim)
        return cls(spec.heads, spec.kv_heads, spec.head_dim, spec.head_dim)


@dataclass(frozen=True)
class Setting:
    """What a kernel is built for."""

    arena: Arena
    model: ModelSpec
    spec: AttentionSpec | LatentSpec  # with one rank's heads
    limits: Limits
    pages: Tensor  # the device's list of every span's pages, which holds zeros until the kernels are built

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.model.dtype)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.arena.device)

    def workspace(self, size: int) -> Tensor:
        return self.arena.take("attention_workspace", (size,), torch.uint8).zero_()


class Kernel(ABC):
    """Making one takes its lasting memory, which meta tensors can do. All its layers then share it."""

    library: ClassVar[str]

    def __init__(self, setting: Setting) -> None:
        self.setting, self.sizes = setting, HeadSizes.of(setting.spec)

    @classmethod
    @abstractmethod
    def refusal(cls, model: ModelSpec, spec: Any, gpu: Gpu) -> str | None:
        """Why it cannot take this attention, in 16 bits on an NVIDIA GPU."""

    @classmethod
    @abstractmethod
    def drawback(cls, spec: Any) -> str | None:
        """Why Triton is the better choice, as measured on Hopper."""

    @abstractmethod
    def build(self) -> None:
        """Compile, load and run all that a step may need."""

    def for_step(self, shape: StepShape) -> "Kernel":
        """Itself, or one that it built because that is faster for such a step."""
        return self

    def prepare(self, table: HostTable, shape: StepShape) -> None:  # noqa: B027 (not all have plans)
        """Queue the step's plan. The last step's must have reached the device, since they share pinned memory."""

    @abstractmethod
    def run(self, operation: Any, out: Any) -> None: ...

    def scratch(self, operation: Any) -> int:
        """Bytes that `run` takes from torch's allocator."""
        return 0


class RaggedKernel(Kernel):
    """It reads no pages, and so runs `RaggedAttention`."""

    granule: int


class _AsBackend(Backend):
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.name = kernel.library

    def refusal(self, work: Any, target: Target) -> None:
        return None

    def run(self, operation: Any, out: Any, launcher: Any) -> None:
        self._kernel.run(operation, out)

    def scratch(self, operation: Any, target: Target) -> int:
        return self._kernel.scratch(operation)


def delegated(operation: Operation[Out], kernel: Kernel | None) -> Operation[Out]:
    return operation.by(_AsBackend(kernel) if kernel else None)
