"""Two nodes compare these digests to tell whether they have the same weights, and would fill their stores alike."""

import hashlib
import math
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from snugllm.checkpoint.stored import StoredTensor
from snugllm.model.stores import HeldStore
from snugllm.planner.plan import Plan
from snugllm.spec.handover import Node, RankMemory
from snugllm.spec.sizes import KIB, ceil_div
from snugllm.spec.step import PAGE_SIZE

_SAMPLED_TENSORS = 127  # of each kind
_SAMPLED_BYTES = 4 * KIB  # at the start, the middle and the end of each


def identify(
    plan: Plan, stored: Mapping[str, StoredTensor] | None, stores: Mapping[str, HeldStore], memories: list[RankMemory]
) -> Node:
    """Describe this node to its peers.

    A model's path differs between machines, and a fine-tune has its base's config. So the weights are sampled.
    """
    return Node(
        engine_id=uuid.uuid4().hex,
        model=plan.name,
        fingerprint=_hash_values([plan.model.identity(), hash_weights(stored)]),
        cache_dtype=plan.model.cache_dtype,
        layout=_hash_layout(stores),
        memories=memories,
    )


def _hash_layout(stores: Mapping[str, HeldStore]) -> str:
    """Hash the stores' names and shapes, as a rank with all the heads would have them."""
    shapes = []
    for name, held in sorted(stores.items()):
        store = held.store
        width = store.shape[-1]
        tokens = math.prod(store.shape) // (len(store.heads) * width)
        shapes.append([name, store.per, tokens, store.heads.whole, width])
    return _hash_values([PAGE_SIZE, shapes])


def _hash_values(values: object) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(values), digest_size=8).hexdigest()


def hash_weights(stored: Mapping[str, StoredTensor] | None) -> bytes:
    """Hash a sample of a checkpoint's tensors. It does not depend on how they are shared out among files."""
    digest = hashlib.blake2b(digest_size=16)
    for tensor in _sample(stored or {}):
        size = min(tensor.size, _SAMPLED_BYTES)
        last = tensor.size - size
        for start in sorted({0, last // 2, last}):
            digest.update(replace(tensor, offset=tensor.offset + start, size=size).read().tobytes())
    return digest.digest()


def _sample(stored: Mapping[str, StoredTensor]) -> Iterator[StoredTensor]:
    """Yield some tensors of each kind, since nearly all tensors are experts, which a fine-tune may leave alone."""
    kinds = defaultdict(list)
    for name, tensor in sorted(stored.items()):
        kinds[re.sub(r"\d+", "", name)].append(tensor)
    for tensors in kinds.values():
        for tensor in tensors[:: ceil_div(len(tensors), _SAMPLED_TENSORS)]:
            yield from tensor.extents()
