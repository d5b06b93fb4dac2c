"""Following the memory that torch's allocator would hand out."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snugllm.spec.sizes import round_up

_ALLOCATOR_UNIT = 512


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the `with` block hold at once, and the largest of them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self.largest = 0
        self._held = 0

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", False):
            return result
        given = _storages([*args, *(kwargs or {}).values()])
        for identity, storage in _storages([result]).items():
            if identity not in given:  # so it was not written in place
                self._made(storage, round_up(storage.nbytes(), _ALLOCATOR_UNIT))
        return result

    def _made(self, storage: Any, size: int) -> None:
        self.largest = max(self.largest, size)
        self._add(size)
        weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Iterable[Any]) -> dict[int, Any]:
    leaves = (leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value]))
    storages = [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in storages}
