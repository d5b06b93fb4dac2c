"""Exchanging experts between the GPU and host memory, between steps and in their stream."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from snugllm.model.experts.bank import Bank
from snugllm.model.experts.popularity import PERIOD, Popularity, Swap
from snugllm.model.memory.arena import Arena
from snugllm.spec.sizes import round_up

_LAG = 2  # steps, after which a step has been read, so that its counts cost no wait


class Mover:
    """The CPU's worker runs only inside a step, so the stream's order keeps it from an expert that is half moved."""

    def __init__(self, arena: Arena, resident: Sequence[Bank], hosted: Sequence[Bank]) -> None:
        self._resident, self._hosted = resident, hosted
        experts = len(hosted[0].slot_of)
        shape = (len(hosted), round_up(experts, 4))  # so that each row is aligned
        self.uses = arena.take("tables", shape, torch.int32).zero_()  # by layer and expert, since the last look
        self._seen = arena.take("mailbox", shape, torch.int32)
        largest = max(tensor[0].nbytes for bank in hosted for tensor in bank.tensors)
        self._spare = arena.take("streaming", (largest,), torch.uint8)
        self._copied: Any = arena.module.Event()
        # Each action can be repeated until the next begins, so an interrupt loses no expert.
        self._journal: deque[Callable[[], object]] = deque()
        self.swaps = 0

    def reset(self) -> None:
        """Start from the tables as they are on the device."""
        self._carry_out()
        inside, outside = (_tables(banks) for banks in (self._resident, self._hosted))
        self._slots, self._popularity = np.maximum(inside, outside), Popularity(inside >= 0, outside >= 0)
        self._steps = 0

    def before_step(self) -> None:
        self._steps += 1
        if self._steps == PERIOD:
            self._seen.copy_(self.uses, non_blocking=True)
            self._copied.record()
            self.uses.zero_()
        elif self._steps == PERIOD + _LAG:
            self._steps = _LAG
            self._copied.synchronize()
            for swap in self._popularity.update(self._seen.numpy()[:, : self._slots.shape[1]]):
                self._journal.extend(list(self._actions(swap)))
                self._carry_out()
                self.swaps += 1

    def _actions(self, swap: Swap) -> Iterator[Callable[[], object]]:
        resident, hosted, slots = self._resident[swap.layer], self._hosted[swap.layer], self._slots[swap.layer]
        inside, outside = int(slots[swap.leaves]), int(slots[swap.enters])
        slots[swap.enters], slots[swap.leaves] = inside, outside
        for here, there in zip(resident.tensors, hosted.tensors, strict=True):
            near, far = (entry.view(-1).view(torch.uint8) for entry in (here[inside], there[outside]))
            spare = self._spare[: len(near)]
            for target, source in ((spare, near), (near, far), (far, spare)):
                yield partial(target.copy_, source, non_blocking=True)
        yield partial(resident.slot_of[swap.enters].fill_, inside)
        yield partial(resident.slot_of[swap.leaves].fill_, -1)
        yield partial(hosted.slot_of[swap.leaves].fill_, outside)
        yield partial(hosted.slot_of[swap.enters].fill_, -1)

    def _carry_out(self) -> None:
        while self._journal:
            self._journal[0]()
            self._journal.popleft()


def _tables(banks: Sequence[Bank]) -> np.ndarray:
    return np.stack([bank.slot_of.cpu().numpy() for bank in banks])
