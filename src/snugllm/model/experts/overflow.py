"""In a step that streams nothing, a streaming buffer takes the misses for which the expert cache has no slot."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snugllm.kernels.copy_rows import CopyRows
from snugllm.kernels.experts.divert import Divert
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena


class Overflow:
    """Layers take turns at the same memory and the same tables."""

    def __init__(self, arena: Arena, hosted: Sequence[Bank], buffers: Sequence[Bank], fetch_cost: float) -> None:
        def table(length: int) -> Tensor:
            return arena.take("tables", (length,), torch.int32).zero_()

        self._hosted = hosted
        self._fetch_cost = fetch_cost
        self._most_copies = [len(buffer) for buffer in buffers]
        self._moves = table(1 + 2 * max(self._most_copies))
        self._left = table(len(hosted[0].slot_of))
        self._in_buffer = table(len(hosted[0].slot_of))
        self._buffers = [replace(buffer, slot_of=self._in_buffer) for buffer in buffers]
        self._mirrors = [buffer.mirror(bank, arena) for buffer, bank in zip(buffers, hosted, strict=True)]

    def divert(self, run: Run, layer: int, routing: Routing, admitted: Tensor) -> Tensor:
        """Choose the misses for the buffer, given the cache's moves. Return the table of those left to the CPU."""
        run(
            Divert(
                experts=routing.experts,
                on_cpu=self._hosted[layer].slot_of,
                admitted=admitted,
                in_buffer=self._in_buffer,
                left=self._left,
                moves=self._moves,
                fetch_cost=self._fetch_cost,
                most=self._most_copies[layer],
            )
        )
        return self._left

    def add(self, run: Run, layer: int, x: Tensor, routing: Routing, total: Tensor | None) -> Tensor:
        """Copy the experts that have been diverted, and return `total` plus their part of the result."""
        run(CopyRows(self._mirrors[layer], self._moves, to_ram=False))
        return self._buffers[layer](run, x, routing, total)

    def do_without_pinning(self) -> None:
        """Divert nothing, since no kernel can reach RAM. The planned launches still run."""
        self._most_copies = [0] * len(self._buffers)
        self._mirrors = [each.without_ram() for each in self._mirrors]
