"""Where RAM has room for all the experts, those on the GPU are a cache of them, which every step updates."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.copy_rows import CopyRows, Mirror
from snugllm.kernels.experts.admit import Admit
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena


class _CachedLayer(NamedTuple):
    resident: Bank
    hosted: Bank
    mirror: Mirror
    homes: Tensor
    scores: Tensor


class ExpertCache:
    """A miss either crosses the bus and stays on the GPU, or is computed by the CPU meanwhile.

    An expert is in the table of only one of its banks. Since RAM never loses one, an eviction copies nothing.
    """

    def __init__(self, arena: Arena, resident: Sequence[Bank], hosted: Sequence[Bank], fetch_cost: float) -> None:
        self._fetch_cost = fetch_cost
        self._most_copies = max(bank.routed for bank in resident)
        self.moves = arena.take("tables", (1 + 2 * self._most_copies,), torch.int32).zero_()
        self._layers = [_layer(arena, *banks) for banks in zip(resident, hosted, strict=True)]

    def admit(self, run: Run, layer: int, routing: Routing) -> None:
        """Divide a layer's misses between the bus and the CPU."""
        own = self._layers[layer]
        run(
            Admit(
                experts=routing.experts,
                scores=own.scores,
                homes=own.homes,
                on_gpu=own.resident.slot_of,
                on_cpu=own.hosted.slot_of,
                moves=self.moves,
                fetch_cost=self._fetch_cost,
                most=self._most_copies,
            )
        )

    def fetch(self, run: Run, layer: int) -> None:
        """Copy the experts that have just been admitted."""
        run(CopyRows(self._layers[layer].mirror, self.moves, to_ram=False))

    def cached_slots(self) -> dict[Bank, set[int]]:
        """Wait for the device, and return the slots of each hosted bank whose experts are on the GPU too."""
        tables = torch.stack([torch.where(own.hosted.slot_of < 0, own.homes, -1) for own in self._layers]).tolist()
        return {own.hosted: set(table) - {-1} for own, table in zip(self._layers, tables, strict=True)}

    def reset(self) -> None:
        """Fill the GPU's slots with the first experts. An interrupted step may have admitted one and not fetched it."""
        for resident, hosted, _, homes, scores in self._layers:
            count = resident.routed
            for on_gpu, in_ram in zip(resident.tensors, hosted.tensors, strict=True):
                on_gpu[:count].copy_(in_ram[:count], non_blocking=True)
            is_cached = homes < count
            resident.slot_of.copy_(torch.where(homes < 0, resident.slot_of, torch.where(is_cached, homes, -1)))
            hosted.slot_of.copy_(torch.where(is_cached, -1, homes))
            scores.zero_()

    def do_without_pinning(self) -> None:
        """Keep the first experts on the GPU, since no kernel can reach the others. The planned launches still run."""
        self._most_copies = 0
        self._layers = [own._replace(mirror=own.mirror.without_ram()) for own in self._layers]


def _layer(arena: Arena, resident: Bank, hosted: Bank) -> _CachedLayer:
    return _CachedLayer(
        resident=resident,
        hosted=hosted,
        mirror=resident.mirror(hosted, arena),
        homes=arena.take("tables", hosted.slot_of.shape, torch.int32).copy_(hosted.slot_of),
        scores=arena.take("tables", hosted.slot_of.shape, torch.float32),
    )
