"""The arena hands out memory that lasts as long as the model, under the names of the ledger's lines."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snugllm.model.memory.region import Region
from snugllm.spec.errors import OffPlanError
from snugllm.spec.formats import CacheType
from snugllm.spec.sizes import GIB, KIB, round_up

HOST_LINES = ("experts", "ngram_table", "mailbox", "prefix_cache", "expert_workspace", "staging")
"""These lines are in host memory, whatever the device."""

PINNED_LINES = ("mailbox", "staging")
"""Beside a GPU, torch pins these, and rounds each up to a power of two."""

_REGION_LINES = ("experts", "ngram_table", "prefix_cache")  # These are large, so each is a `Region` of its exact size.

_ALIGNMENT = 256
_PINNED_PIECE = 64 * GIB  # NVIDIA's drivers from 580 on refuse to pin 512 GiB or more in one call.
_LARGEST_PAGE = 64 * KIB


def torch_dtype(name: CacheType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class Arena:
    """Each line is one block of the planned size, so the allocator's rounding wastes nothing.

    Without a `budget` there is no limit; on the meta device, that is how the planner finds the sizes.
    """

    def __init__(self, device: torch.device, budget: Mapping[str, int] | None = None) -> None:
        self.device = device
        # Streams and events come from here. Without a GPU they do nothing.
        self.module = torch.cuda if device.type == "cuda" else torch.cpu
        self.taken: Counter[str] = Counter()
        self.regions: dict[str, Region] = {}  # by line
        self._piece_starts = {line: [0] for line in _REGION_LINES}  # A region's pieces are pinned one by one.
        self._budget = budget
        self._blocks: dict[str, Tensor] = {}

    def take(self, line: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialised tensor."""
        size = math.prod(shape) * dtype.itemsize
        if line in _REGION_LINES:
            self._keep_within_a_piece(line, size)
        start = self.taken[line]
        self.taken[line] += round_up(size, _ALIGNMENT)
        if self._budget is None or not size:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if self.taken[line] > self._budget.get(line, 0):
            raise OffPlanError(f"The model asked for more {line} than was planned")
        if line not in self._blocks:
            self._blocks[line] = self._block(line, self._budget[line])
        return self._blocks[line][start : start + size].view(dtype).view(shape)

    def pin(self, line: str) -> bool:
        """Pin a line's region, if it has one, before it is filled. The result is false if the driver refuses."""
        return line not in self.regions or self.regions[line].pin(self._piece_starts[line])

    def _keep_within_a_piece(self, line: str, size: int) -> None:
        """Begin a piece, on a page of its own, if the next tensor would overfill the last one.

        The driver refuses a copy that straddles two pieces. No tensor does, and each copy stays within one tensor.
        """
        filled = self.taken[line] - self._piece_starts[line][-1]
        if filled and size and filled + size > _PINNED_PIECE:
            self.taken[line] = round_up(self.taken[line], _LARGEST_PAGE)
            self._piece_starts[line].append(self.taken[line])

    def _block(self, line: str, size: int) -> Tensor:
        if self.device.type == "meta" or line not in HOST_LINES:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if line in _REGION_LINES:
            self.regions[line] = Region.of(size)
            return self.regions[line].tensor()
        return torch.empty(size, dtype=torch.uint8, pin_memory=line in PINNED_LINES and self.device.type == "cuda")
