"""The prefix cache keeps the pages and snapshots that the device has evicted in these tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm.kernels.copy_rows import CopyRows, Mirror
from snugllm.kernels.operation import Run
from snugllm.model.memory.arena import Arena
from snugllm.model.stores import HeldStore, Store
from snugllm.spec.limits import Limits


def take_ram_rows(arena: Arena, stores: Sequence[Store], limits: Limits) -> list[Tensor]:
    """Return the rows that each store has in RAM: pages for a store per token, and snapshots for one per request."""
    counts = {"token": limits.ram_pages, "request": limits.ram_snapshots}
    return [arena.take("prefix_cache", (counts[store.per], *store.shape), store.dtype) for store in stores]


class RamStores:
    def __init__(self, arena: Arena, stores: Sequence[HeldStore], limits: Limits) -> None:
        self.limits = limits  # The scheduler keeps within these.
        self._pages = [held.rows for held in stores if held.store.per == "token"]
        # The table is taken in any case, so that the device's ledger does not depend on the size of this cache.
        self._table = arena.take("tables", Mirror.table_shape(len(self._pages)), torch.int64)
        self._mirror: Mirror | None = None
        self.snapshots: list[Tensor] = []
        if limits.ram_pages:
            rows = take_ram_rows(arena, [held.store for held in stores], limits)
            pairs = list(zip(stores, rows, strict=True))
            self.snapshots = [own for held, own in pairs if held.store.per == "request"]
            pages = [own for held, own in pairs if held.store.per == "token"]
            self._mirror = Mirror.of(self._pages, pages, self._table) if pages else None

    def copy_pages(
        self, run: Run, sources: Sequence[int], targets: Sequence[int], *, to_ram: bool, in_background: bool = False
    ) -> None:
        """Queue a copy of pages between the device and RAM. No page may be a target twice."""
        if self._mirror is None:
            return
        rows = [row for move in zip(sources, targets, strict=True) for row in move]
        moves = torch.tensor([len(sources), *rows], dtype=torch.int32)
        run(CopyRows(self._mirror, moves.to(self._table.device, non_blocking=True), to_ram, in_background))

    def do_without_pinning(self) -> None:
        """Keep nothing in RAM, since no kernel can reach it. The planned launch still loads, and copies nothing."""
        self.limits = self.limits.without_ram_cache
        if self._mirror:
            self._mirror = self._mirror.without_ram()
