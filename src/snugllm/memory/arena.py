"""Memory that lasts as long as the model, taken under the names of the ledger's lines."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snugllm.spec.errors import OffPlanError
from snugllm.spec.formats import CacheType
from snugllm.spec.sizes import round_up

_ALIGNMENT = 256


def torch_dtype(name: CacheType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class Arena:
    """Each line is one block of the planned size, so the allocator's rounding wastes nothing.

    Without a `budget` there is no limit; on the meta device, that is how the planner finds the sizes.
    """

    def __init__(self, device: torch.device, budget: Mapping[str, int] | None = None) -> None:
        self.device = device
        self.taken: Counter[str] = Counter()
        self._budget = budget
        self._blocks: dict[str, Tensor] = {}

    def take(self, line: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor."""
        start, size = self.taken[line], math.prod(shape) * dtype.itemsize
        self.taken[line] += round_up(size, _ALIGNMENT)
        if self._budget is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if self.taken[line] > self._budget.get(line, 0):
            raise OffPlanError(f"The model asked for more {line} than was planned")
        if line not in self._blocks:
            self._blocks[line] = torch.empty(self._budget[line], dtype=torch.uint8, device=self.device)
        return self._blocks[line][start : start + size].view(dtype).view(shape)
