"""Telling whether two nodes would fill a page alike."""

import hashlib
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from snugllm.checkpoint.shards import StoredTensor
from snugllm.spec.handover import Node, Pool
from snugllm.spec.libraries import Libraries
from snugllm.spec.plan import Plan
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import KIB, ceil_div
from snugllm.spec.step import PAGE_SIZE

_SAMPLED_TENSORS, _SAMPLED_BYTES = 127, 4 * KIB  # of each kind, and of each of those


def identify(plan: Plan, stored: Mapping[str, StoredTensor] | None, pools: list[Pool]) -> Node:
    """A model's path differs between machines, and a fine-tune has its base's config. So the weights are sampled."""
    shape = replace(plan.model, dtype="float32", cache_dtype="float32", max_positions=0, quantisation=Quantisation())
    digest = hashlib.blake2b(repr((replace(shape, libraries=Libraries()), PAGE_SIZE)).encode(), digest_size=8)
    for tensor in _sample(stored or {}):
        digest.update(replace(tensor, size=min(tensor.size, _SAMPLED_BYTES)).read().tobytes())
    return Node(uuid.uuid4().hex, plan.name, digest.hexdigest(), plan.model.cache_dtype, pools)


def _sample(stored: Mapping[str, StoredTensor]) -> Iterator[StoredTensor]:
    """Nearly all tensors are experts, which a fine-tune may leave alone. So each kind is sampled on its own."""
    kinds = defaultdict(list)
    for name, tensor in sorted(stored.items()):
        kinds[re.sub(r"\d+", "", name)].append(tensor)
    for tensors in kinds.values():
        yield from tensors[:: ceil_div(len(tensors), _SAMPLED_TENSORS)]
