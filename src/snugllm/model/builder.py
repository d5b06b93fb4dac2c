"""Blocks are built with a `Builder`, from which they take all that they hold."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from snugllm.kernels.backend import Choose
from snugllm.model.batch import Batch
from snugllm.model.experts.bank import Banks
from snugllm.model.hints import Hints
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.spec import ModelSpec
from snugllm.model.stores import HeldStore, Store
from snugllm.model.weights.parameters import Weights
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.placement import UNSHARDED, Cut, Shard
from snugllm.spec.quantisation import Quantisation

if TYPE_CHECKING:
    from snugllm.model.libraries.chosen import AttentionBackends

Shared = TypeVar("Shared")


class Builder:
    """A builder serves one rank. On meta tensors, what blocks take from it becomes the plan's ledger.

    Where there is a `gpu`, blocks choose their backends with `choose`.
    """

    def __init__(
        self,
        model: ModelSpec,
        limits: Limits,
        arena: Arena,
        shard: Shard = UNSHARDED,
        gpu: Gpu | None = None,
        choose: Choose | None = None,
    ) -> None:
        self.model = model
        self.limits = limits
        self.arena = arena
        self.shard = shard
        self.gpu = gpu
        self.choose = choose
        self.cache_dtype = torch_dtype(model.cache_dtype)
        self.weights = Weights(arena, model.dtype, model.quantisation, shard)
        # Each step lists the pages of all its spans here.
        self.listed_pages = self.table(limits.max_num_seqs * limits.request_pages)

        # Blocks add to these.
        self.stores: dict[str, HeldStore] = {}
        self.hints: list[Hints] = []
        self.banks: list[Banks] = []  # of each block of routed experts
        self.attention_backends: list[AttentionBackends] = []
        self.preludes: list[Callable[[Batch], None]] = []  # Each runs once a step, before the first block.
        self.postludes: list[Callable[[Batch], None]] = []  # Each runs once a step's drafts have been accepted.
        self._shared: dict[Hashable, Any] = {}

    def for_drafter(self, hidden_size: int, quantisation: Quantisation) -> "Builder":
        """Return a builder with weights and experts of its own. A drafter attends only in decodes, with no library."""
        own = copy.copy(self)
        own.model = replace(self.model, hidden_size=hidden_size, quantisation=quantisation)
        own.weights = Weights(self.arena, self.model.dtype, quantisation, self.shard)
        own.choose = None
        own.banks = []
        return own

    def store(self, name: str, store: Store) -> Tensor:
        """Declare what a block remembers between steps, and return its rows. The name is the same on every rank."""
        self.stores[name] = HeldStore.take(store, self.arena, self.limits)
        return self.stores[name].rows

    def cache_scales(self, name: str, sides: Sequence[Literal["k", "v"]], heads: Cut) -> Tensor | None:
        """Return what a block's keys and values are divided by in the cache, if anything, as [sides, heads]."""
        if self.model.cache_dtype == self.model.dtype:
            return None
        return self.weights.cache_scales(name, sides, heads)

    def table(self, *shape: int) -> Tensor:
        """Return a lasting tensor of int32 zeros."""
        return self.arena.take("tables", shape, torch.int32).zero_()

    def shared(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """Return the one object that all the blocks with this key share. The first of them makes it."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(Shared, self._shared[key])
