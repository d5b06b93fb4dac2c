"""What every library's kernel declares, and how an operation is handed to one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.operation import Backend, Operation, Out
from snugllm.memory.arena import Arena, torch_dtype
from snugllm.spec.machine import Gpu
from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec
from snugllm.spec.plan import Limits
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


class SquareKernel(Kernel):
    """It reads no pages, and so runs `SquareAttention`."""

    granule: int


class _Delegated(Operation[Out]):
    def __init__(self, operation: Operation[Out], kernel: Kernel) -> None:
        self._operation, self._library = operation, kernel.library
        run, scratch = (lambda _, out, __: kernel.run(operation, out)), (lambda _: kernel.scratch(operation))
        self.backends = (Backend(kernel.library, "what the plan gave it", lambda *_: True, run, scratch),)

    @property
    def case(self) -> str:
        return f"{self._operation.case}, by {self._library}"

    def output(self) -> Out:
        return self._operation.output()

    def reference(self, out: Out) -> None:
        self._operation.reference(out)

    def reference_scratch(self) -> int:
        return self._operation.reference_scratch()


def delegated(operation: Operation[Out], kernel: Kernel | None) -> Operation[Out]:
    return _Delegated(operation, kernel) if kernel else operation
