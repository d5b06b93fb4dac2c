"""An operation is one call's arguments, with the backends that can compute its result."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, Self, TypeVar

from snugllm.kernels.backend import TORCH_ON_CPU, TRITON, Backend

Out = TypeVar("Out")


class Operation(ABC, Generic[Out]):
    """Subclasses are dataclasses, and their tensors are contiguous unless they say otherwise."""

    backends: tuple[Backend, ...] = (TRITON, TORCH_ON_CPU)  # fastest first
    _library: str | None = None
    _tiled_for: int | None = None

    @property
    def case(self) -> str:
        """All the calls of one case go to one backend."""
        name = type(self).__name__
        return f"{name}, by {self._library}" if self._library else name

    def by(self, library: Backend | None) -> Self:
        """Give this call to a library that its block chose as it was built. None changes nothing."""
        if library:
            self.backends = (library,)
            self._library = library.name
        return self

    def tiled_for(self, tokens: int) -> Self:
        """Make the launches of a call with this many tokens. In a cut, they must not vary with the true number."""
        self._tiled_for = tokens
        return self

    def tiled_tokens(self, own: int) -> int:
        """Return the number of tokens that the launches are chosen for, given this call's own."""
        return self._tiled_for or own

    @abstractmethod
    def output(self) -> Out:
        """Return where the result goes. Its size depends on shapes alone."""

    @abstractmethod
    def reference(self, out: Out) -> None:
        """Compute the result in torch, which is its definition. This may branch on values."""

    @abstractmethod
    def reference_scratch(self) -> int:
        """Return a bound on the bytes that `reference` holds at once, whatever the values."""

    def scratch_per_thread(self) -> int:
        """Return the bytes that `reference` holds besides, for each of torch's threads."""
        return 0

    @property
    def suits_native(self) -> bool:
        """The C++ library takes an operation only if this is true."""
        return True

    def native_scratch(self) -> int:
        """Return the bytes that the C++ library needs for this call."""
        return 0


class Run(Protocol):
    """Compute an operation. The engine's `Run` obeys the plan, and the planner's only takes notes."""

    def __call__(self, operation: Operation[Out], /) -> Out: ...
