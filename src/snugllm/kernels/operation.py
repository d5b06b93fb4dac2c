"""An operation is one call's arguments, and the backends that can compute its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from snugllm.kernels import native
from snugllm.kernels.launch import Launcher
from snugllm.spec.machine import Gpu

Out = TypeVar("Out")


@dataclass(frozen=True)
class Backend:
    name: str
    domain: str  # what it covers, in words
    covers: Callable[[Any, Gpu | None], bool]  # whether it can run this very operation on this device
    run: Callable[[Any, Any, Launcher], None]  # takes the operation and its output
    # A backend that the planner cannot run on meta tensors declares its peak scratch bytes instead.
    scratch: Callable[[Any], int] | None = None


def torch_backend(domain: str, covers: Callable[[Any, Gpu | None], bool]) -> Backend:
    return Backend("torch", domain, covers, lambda op, out, _: op.reference(out), lambda op: op.reference_scratch())


TRITON = Backend(
    "triton", "work on a GPU", lambda _, gpu: gpu is not None, lambda op, out, launcher: op.triton(out, launcher)
)
TORCH_ON_CPU = torch_backend("work on the CPU", lambda _, gpu: gpu is None)
NATIVE = Backend(
    "native",
    domain="work on the CPU, where Snug was installed with a C++ compiler",
    covers=lambda op, gpu: gpu is None and native.available() and op.suits_native,
    run=lambda op, out, _: op.native(out),
    scratch=lambda op: op.native_scratch(),
)


class Operation(ABC, Generic[Out]):
    """Tensors are contiguous. One that TRITON runs also has `triton(out, launcher)`, and NATIVE `native(out)`."""

    backends: tuple[Backend, ...] = (TRITON, TORCH_ON_CPU)  # fastest first

    @property
    def case(self) -> str:
        """The planner chooses one backend for all the calls of a case."""
        return type(self).__name__

    @abstractmethod
    def output(self) -> Out:
        """Where the result goes. Its size depends on shapes alone."""

    @abstractmethod
    def reference(self, out: Out) -> None:
        """The definition, in torch. It may branch on values."""

    @abstractmethod
    def reference_scratch(self) -> int:
        """A bound on the bytes that `reference` holds at once, whatever the values."""

    @property
    def suits_native(self) -> bool:
        return True

    def native_scratch(self) -> int:
        return 0


class Run(Protocol):
    """Computes an operation. The runtime's obeys the plan, and the planner's only takes notes."""

    def __call__(self, operation: Operation[Out], /) -> Out: ...
