"""A store is what a block remembers between steps. The scheduler knows it only as pages, slots and snapshots."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from snugllm.model.memory.arena import Arena
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Cut


@dataclass(frozen=True)
class Store:
    """A store per token has a row for each page of the pool. A store per request has one for each slot."""

    per: Literal["token", "request"]
    shape: tuple[int, ...]  # of a row, which ends with this rank's heads and their width
    dtype: torch.dtype
    heads: Cut  # A latent counts as one head, and has no dimension for it.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole_row_bytes(self) -> int:
        """A row is this large on a rank that has all the heads."""
        return self.row_bytes // len(self.heads) * self.heads.whole


@dataclass(frozen=True)
class HeldStore:
    """A store, with its memory on one rank."""

    store: Store
    rows: Tensor  # [pages or slots, *shape]
    snapshots: Tensor | None = None  # [snapshots, *shape]

    @classmethod
    def take(cls, store: Store, arena: Arena, limits: Limits) -> "HeldStore":
        """Take the memory from the arena, where each kind of row has its own line of the ledger."""

        def zeros(line: str, rows: int) -> Tensor:
            return arena.take(line, (rows, *store.shape), store.dtype).zero_()

        if store.per == "token":
            return cls(store, rows=zeros("kv_cache", limits.pages))
        snapshots = zeros("snapshots", limits.snapshots) if limits.snapshots else None
        return cls(store, rows=zeros("states", limits.max_num_seqs), snapshots=snapshots)
