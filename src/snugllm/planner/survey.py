"""A survey builds one of each of a model's distinct blocks, which answers some questions far sooner than a trace."""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import torch

from snugllm.model.builder import Builder
from snugllm.model.memory.arena import Arena
from snugllm.model.spec import ModelSpec
from snugllm.model.vocabulary import Vocabulary
from snugllm.spec.limits import Limits
from snugllm.spec.placement import UNSHARDED, Placement, Shard
from snugllm.spec.step import PAGE_SIZE


class StoreSizes(NamedTuple):
    """These are the bytes of a model's stores, over all its blocks and heads."""

    page: int
    state: int  # of one request


@lru_cache(maxsize=256)
def store_sizes(model: ModelSpec, context: int) -> StoreSizes:
    """A block may keep its keys per token in a short context, and per request in a longer one."""
    counts = Counter(spec for _, spec in model.blocks)
    layers = {spec: layer for layer, spec in model.blocks}
    sizes: Counter[str] = Counter()
    for spec, layer in layers.items():
        builder = least_builder(model, UNSHARDED, context)
        spec.build(builder, layer)
        for held in builder.stores.values():
            sizes[held.store.per] += counts[spec] * held.store.row_bytes
    if model.drafter:
        builder = least_builder(model, UNSHARDED, context)
        model.drafter.build(builder, Vocabulary.of(builder))
        for held in builder.stores.values():
            sizes[held.store.per] += held.store.row_bytes
    return StoreSizes(page=sizes["token"], state=sizes["request"])


@lru_cache(maxsize=64)
def stand_ins(model: ModelSpec, placement: Placement) -> tuple[Shard, ...]:
    """Return, for each rank, the first rank that holds tensors of the same sizes. Only those are traced."""
    if placement.ranks == 1:
        return (Shard(placement),)
    first_with: dict[Hashable, Shard] = {}
    shards = [Shard(placement, rank) for rank in range(placement.ranks)]
    return tuple(first_with.setdefault(_held_shapes(model, shard), shard) for shard in shards)


def _held_shapes(model: ModelSpec, shard: Shard) -> Hashable:
    builder = least_builder(model, shard, context=1)
    vocabulary = Vocabulary.of(builder)
    of_drafter = model.drafter.build(builder, vocabulary).parameters if model.drafter else ()
    for spec, layer in {spec: layer for layer, spec in model.blocks}.items():
        spec.build(builder, layer)
    parameters = tuple(
        (parameter.role, parameter.tensor.shape) for parameter in (*builder.weights.parameters, *of_drafter)
    )
    stores = tuple(held.store.shape for held in builder.stores.values())
    return parameters, stores, frozenset(builder.arena.taken.items())


def least_builder(model: ModelSpec, shard: Shard = UNSHARDED, context: int = 1) -> Builder:
    """Return a builder on meta tensors, with the smallest limits that have this context."""
    limits = Limits(max_model_len=context, max_num_seqs=1, max_num_batched_tokens=1, kv_cache_tokens=PAGE_SIZE)
    return Builder(model, limits, Arena(torch.device("meta")), shard)
