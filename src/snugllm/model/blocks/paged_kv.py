"""For attention to the whole context, keys and values are a store per token."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.attention.decode import DecodeAttention
from snugllm.kernels.attention.gather import EntryParts, GatherKv
from snugllm.kernels.attention.prefill import PrefillAttention
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.libraries import cudnn, flashinfer
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import HeadSizes, RaggedLibrary
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.step import PAGE_SIZE

RotateAndCache: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""It writes the step's keys and values to a cache, at the given locations, and returns the queries."""


def empty_result(batch: Batch, queries: Tensor) -> Tensor:
    """Padding that held leftovers would be routed to experts that no real token needs, so it gets zeros."""
    return torch.zeros_like(queries) if batch.shape.padded else torch.empty_like(queries)


class PagedKv:
    def __init__(self, builder: Builder, name: str, sizes: HeadSizes, kv_heads: Cut) -> None:
        page = (2, PAGE_SIZE, sizes.kv_heads, sizes.key_dim)  # Keys come before values. This is FlashInfer's NHD.
        self.cache = builder.store(name, Store("token", page, builder.cache_dtype, kv_heads))
        self._sizes = sizes
        self._backends = AttentionBackends.of(
            builder, sizes, decode=[flashinfer.PagedDecode], prefill=[flashinfer.PagedPrefill, cudnn.CudnnRagged]
        )

    def __call__(self, batch: Batch, rotate_and_cache: RotateAndCache) -> Tensor:
        """Return the attended values, which are like the queries."""
        return self.attend(batch, rotate_and_cache(self.cache, batch.inputs.locations))

    def attend(self, batch: Batch, queries: Tensor) -> Tensor:
        """Attend to the cache, which holds the step's own keys and values already."""
        shape = batch.shape
        scale = self._sizes.scale
        attended = empty_result(batch, queries)
        if shape.decodes:
            decode = DecodeAttention(queries, self.cache, batch.table, range(shape.decodes), scale, into=attended)
            batch.run(decode.by(self._backends.decode))
        if shape.prefills:
            spans = range(shape.decodes, shape.spans)
            prefill = PrefillAttention(queries, self.cache, batch.table, spans, scale, into=attended)
            library = self._backends.prefill_for(shape)
            if not isinstance(library, RaggedLibrary):
                batch.run(prefill.by(library))
            elif shape.long_spans:
                self._prefill_ragged(batch, prefill, library)
            else:
                batch.run(prefill)
        return attended

    def _prefill_ragged(self, batch: Batch, prefill: PrefillAttention, library: RaggedLibrary) -> None:
        """Give a library the new tokens' attention to each other, and let Triton add the keys before them."""
        queries = prefill.queries
        kv_heads, head_dim = self.cache.shape[3:]
        parts = EntryParts.key_and_value(kv_heads * head_dim)
        keys, values = batch.run(GatherKv(self.cache, batch.inputs.locations, parts, queries.dtype))
        lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        ragged = RaggedAttention(
            queries=queries,
            keys=keys.view(-1, kv_heads, head_dim),
            values=values.view(-1, kv_heads, head_dim),
            shape=batch.shape,
            ragged_multiple=library.multiple,
            scale=prefill.scale,
            lse=lse,
            into=prefill.into,
        )
        batch.run(ragged.by(library))
        if not batch.shape.is_all_ragged(library.multiple):
            batch.run(replace(prefill, ragged_multiple=library.multiple, ragged_lse=lse))
