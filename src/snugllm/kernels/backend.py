"""A backend is one way to compute an operation. Triton's kernels, the CPU's and other people's libraries all are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol, TypeVar

from snugllm.kernels.launch import Launcher
from snugllm.spec.machine import Gpu


class Phase(StrEnum):
    """Attention chooses a backend for each of these as it is built. Any other work is an operation."""

    DECODE = "decode"
    PREFILL = "prefill"
    SHORT_PREFILL = "a short step's prefill"


@dataclass(frozen=True)
class Target:
    """A target is all that the choice of a backend, and the size of its scratch, may depend on besides the work."""

    gpu: Gpu | None
    has_native: bool = True  # whether Snug was installed with its C++ library
    torch_threads: int = 1  # at most
    attention_backend: str = "auto"  # as the user named it
    unusable_libraries: tuple[tuple[str, str], ...] = ()  # each with the reason


class Backend(ABC):
    name: str

    @abstractmethod
    def refusal(self, work: Any, target: Target) -> str | None:
        """Say why it should not get this work on this target, or return None to accept."""

    @abstractmethod
    def run(self, operation: Any, out: Any, launcher: Launcher) -> None:
        """Compute the operation into `out`."""

    def scratch(self, operation: Any, target: Target) -> int | None:
        """Return the most bytes that `run` holds at once, or None if the planner can run it on meta tensors to see."""
        return None


Chosen = TypeVar("Chosen", bound=Backend)


class Choose(Protocol):
    """Give a case of work to one of these backends, which are listed fastest first.

    The planner takes the first that accepts it, and writes that in the plan. The engine looks it up there.
    """

    def __call__(self, case: str, backends: Sequence[Chosen], work: Any, /) -> Chosen: ...


class TritonBackend(Backend):
    """It calls the operation's `triton(out, launcher)`."""

    name = "triton"

    def refusal(self, work: Any, target: Target) -> str | None:
        return None if target.gpu else "it takes only work on a GPU"

    def run(self, operation: Any, out: Any, launcher: Launcher) -> None:
        operation.triton(out, launcher)


class NativeBackend(Backend):
    """It calls the operation's `native(out)`."""

    name = "native"

    def refusal(self, work: Any, target: Target) -> str | None:
        if target.gpu is None and target.has_native and work.suits_native:
            return None
        return "it takes only work on the CPU, where Snug was installed with a C++ compiler"

    def run(self, operation: Any, out: Any, launcher: Launcher) -> None:
        operation.native(out)

    def scratch(self, operation: Any, target: Target) -> int:
        return int(operation.native_scratch())


class TorchBackend(Backend):
    """It calls the operation's `reference(out)`. On a GPU, that must not branch on values."""

    name = "torch"

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu

    def refusal(self, work: Any, target: Target) -> str | None:
        if target.gpu and not self._on_gpu:
            return "it takes only work on the CPU"
        return None

    def run(self, operation: Any, out: Any, launcher: Launcher) -> None:
        operation.reference(out)

    def scratch(self, operation: Any, target: Target) -> int:
        return int(operation.reference_scratch() + target.torch_threads * operation.scratch_per_thread())


TRITON = TritonBackend()
NATIVE = NativeBackend()
TORCH_ON_CPU = TorchBackend(on_gpu=False)
TORCH_ANYWHERE = TorchBackend(on_gpu=True)
