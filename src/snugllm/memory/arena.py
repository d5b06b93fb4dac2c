"""Memory that lasts as long as the model, taken under the names of the ledger's lines."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snugllm.memory.region import Region
from snugllm.spec.errors import OffPlanError
from snugllm.spec.formats import CacheType
from snugllm.spec.sizes import round_up

HOST_LINES = ("experts", "mailbox", "expert_workspace")
"""These are in host memory, whatever the device."""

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
        # For streams and events. Without a GPU they do nothing.
        self.module = torch.cuda if device.type == "cuda" else torch.cpu
        self.taken: Counter[str] = Counter()
        self.experts: Region | None = None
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
            self._blocks[line] = self._block(line, self._budget[line])
        return self._blocks[line][start : start + size].view(dtype).view(shape)

    def _block(self, line: str, size: int) -> Tensor:
        if self.device.type == "meta" or line not in HOST_LINES:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if line == "experts":
            self.experts = Region.of(size)
            return self.experts.tensor()
        return torch.empty(size, dtype=torch.uint8, pin_memory=line == "mailbox" and self.device.type == "cuda")
