"""This follows the memory that torch's allocator would hand out."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snugllm.model.batch import Batch
from snugllm.model.decoder import BuiltBlock
from snugllm.spec.sizes import ALLOCATOR_UNIT, round_up


class PeakMemory(TorchDispatchMode):
    """It finds the most bytes that tensors made inside the `with` block hold at once, and the largest of them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self.largest = 0
        self._held = 0
        self._block_peaks: dict[Hashable, int] = {}  # above what was held when the block began

    def compute_block(self, block: BuiltBlock, batch: Batch, x: Tensor) -> Tensor:
        """Compute a block, or reuse the measurement of an equal one that left nothing behind but its result."""
        key = (block.kind, batch.bucket)
        before = self._held
        if key in self._block_peaks:
            self.peak = max(self.peak, before + self._block_peaks[key])
            return torch.empty(x.shape, dtype=x.dtype, device=x.device)

        earlier_peak = self.peak
        self.peak = before
        result = block.compute(batch, x)
        if self._held - before == round_up(x.nbytes, ALLOCATOR_UNIT):
            self._block_peaks[key] = self.peak - before
        self.peak = max(self.peak, earlier_peak)
        return result

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if getattr(func, "is_view", False):
            return result
        given = _storages([*args, *kwargs.values()])
        for identity, storage in _storages([result]).items():
            if identity not in given:  # Otherwise it was written in place.
                self._made(storage, round_up(storage.nbytes(), ALLOCATOR_UNIT))
        return result

    def _made(self, storage: Any, size: int) -> None:
        self.largest = max(self.largest, size)
        self._add(size)
        weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Iterable[Any]) -> dict[int, Any]:
    """Return the storages of the tensors among these values, and in lists among them, by their identity."""
    storages = {}
    for value in values:
        for leaf in value if isinstance(value, list | tuple) else [value]:
            if isinstance(leaf, Tensor):
                storage = leaf.untyped_storage()
                storages[id(storage)] = storage
    return storages
