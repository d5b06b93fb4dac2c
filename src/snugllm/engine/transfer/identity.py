"""Telling whether two nodes have the same weights, and would fill a page alike."""

import hashlib
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from snugllm.checkpoint.shards import StoredTensor
from snugllm.planner.plan import Plan
from snugllm.spec.handover import Node, Pool
from snugllm.spec.libraries import Libraries
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import KIB, ceil_div
from snugllm.spec.step import PAGE_SIZE

_SAMPLED_TENSORS, _SAMPLED_BYTES = 127, 4 * KIB  # of each kind, and at the start, middle and end of each


def identify(plan: Plan, stored: Mapping[str, StoredTensor] | None, pools: list[Pool]) -> Node:
    """A model's path differs between machines, and a fine-tune has its base's config. So the weights are sampled."""
    shape = replace(plan.model, dtype="float32", cache_dtype="float32", max_positions=0, quantisation=Quantisation())
    shape = replace(shape, libraries=Libraries(), tied_embeddings=False)  # The head fills no page.
    digest = hashlib.blake2b(repr((shape, PAGE_SIZE)).encode() + hash_weights(stored), digest_size=8)
    return Node(uuid.uuid4().hex, plan.name, digest.hexdigest(), plan.model.cache_dtype, pools)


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
    """Nearly all tensors are experts, which a fine-tune may leave alone. So each kind is sampled on its own."""
    kinds = defaultdict(list)
    for name, tensor in sorted(stored.items()):
        kinds[re.sub(r"\d+", "", name)].append(tensor)
    for tensors in kinds.values():
        yield from tensors[:: ceil_div(len(tensors), _SAMPLED_TENSORS)]
