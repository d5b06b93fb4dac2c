"""One layer's pages of the KV pool."""

from torch import Tensor

from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec
from snugllm.spec.step import PAGE_SIZE


def take_cache(arena: Arena, spec: AttentionSpec | LatentSpec, model: ModelSpec, pages: int) -> Tensor:
    return arena.take("kv_cache", (pages, *spec.page_shape(PAGE_SIZE)), torch_dtype(model.cache_dtype)).zero_()
