"""The mover exchanges experts between the GPU and host memory, between two steps and in their stream."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from snugllm.model.experts.bank import Bank
from snugllm.model.experts.popularity import PERIOD, Popularity, Swap
from snugllm.model.memory.arena import Arena
from snugllm.spec.sizes import ALIGNED_WORDS, round_up

_LAG = 2  # steps, after which a step has been read, so that its counts cost no wait

_Action: TypeAlias = Callable[[], object]


class Mover:
    """Every PERIOD steps, a mover reads how often each expert was used, and makes the swaps that `Popularity` asks for.

    The CPU's worker runs only inside a step, so the stream's order keeps it from an expert that is half moved.
    """

    def __init__(self, arena: Arena, resident: Sequence[Bank], hosted: Sequence[Bank]) -> None:
        self._resident = resident
        self._hosted = hosted
        self._experts = len(hosted[0].slot_of)
        self.swaps = 0

        shape = (len(hosted), round_up(self._experts, ALIGNED_WORDS))
        self.uses = arena.take("tables", shape, torch.int32).zero_()  # by layer and expert, since the last look
        self._uses_on_host = arena.take("mailbox", shape, torch.int32)
        self._uses_copied: Any = arena.module.Event()

        largest = max(tensor[0].nbytes for bank in hosted for tensor in bank.tensors)
        self._spare = arena.take("streaming", (largest,), torch.uint8)
        # Each action can be repeated until the next begins, so an interrupt loses no expert.
        self._journal: deque[_Action] = deque()

    def reset(self) -> None:
        """Finish a swap that was interrupted, and start from the tables as they are on the device."""
        self._carry_out()
        resident_slots = _slot_tables(self._resident)
        hosted_slots = _slot_tables(self._hosted)
        self._slots = np.maximum(resident_slots, hosted_slots)  # each expert's slot, in whichever memory has it
        routed = np.array([[bank.routed] for bank in self._resident])  # A shared expert stays where it is.
        self._popularity = Popularity(
            resident=(resident_slots >= 0) & (resident_slots < routed), hosted=hosted_slots >= 0
        )
        self._steps = 0

    def before_step(self) -> None:
        """Count a step. At the end of a period this fetches the counts, and `_LAG` steps later it acts on them."""
        self._steps += 1
        if self._steps == PERIOD:
            self._uses_on_host.copy_(self.uses, non_blocking=True)
            self._uses_copied.record()
            self.uses.zero_()
        elif self._steps == PERIOD + _LAG:
            self._steps = _LAG
            self._uses_copied.synchronize()
            uses = self._uses_on_host.numpy()[:, : self._experts]
            for swap in self._popularity.update(uses):
                self._journal.extend(self._plan_swap(swap))
                self._carry_out()
                self.swaps += 1

    def _plan_swap(self, swap: Swap) -> list[_Action]:
        """Note the two experts' new slots, and return the actions that exchange their weights and table entries."""
        resident = self._resident[swap.layer]
        hosted = self._hosted[swap.layer]
        slots = self._slots[swap.layer]
        gpu_slot = int(slots[swap.leaves])
        host_slot = int(slots[swap.enters])
        slots[swap.enters] = gpu_slot
        slots[swap.leaves] = host_slot

        actions: list[_Action] = []
        for resident_tensor, hosted_tensor in zip(resident.tensors, hosted.tensors, strict=True):
            on_gpu = _as_bytes(resident_tensor[gpu_slot])
            on_host = _as_bytes(hosted_tensor[host_slot])
            spare = self._spare[: len(on_gpu)]
            actions.append(partial(spare.copy_, on_gpu, non_blocking=True))
            actions.append(partial(on_gpu.copy_, on_host, non_blocking=True))
            actions.append(partial(on_host.copy_, spare, non_blocking=True))
        actions.append(partial(resident.slot_of[swap.enters].fill_, gpu_slot))
        actions.append(partial(resident.slot_of[swap.leaves].fill_, -1))
        actions.append(partial(hosted.slot_of[swap.leaves].fill_, host_slot))
        actions.append(partial(hosted.slot_of[swap.enters].fill_, -1))
        return actions

    def _carry_out(self) -> None:
        while self._journal:
            self._journal[0]()
            self._journal.popleft()


def _slot_tables(banks: Sequence[Bank]) -> np.ndarray:
    return np.stack([bank.slot_of.cpu().numpy() for bank in banks])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
