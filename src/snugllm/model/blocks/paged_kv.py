"""For attention to the whole context, keys and values are a store per token."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.attention.decode import DecodeAttention, DraftedRows
from snugllm.kernels.attention.gates import GateHeads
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
from snugllm.spec.step import PAGE_SIZE, StepShape

RotateAndCache: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""It writes the step's keys and values to a cache, at the given locations, and returns the queries."""


class PagedKv:
    def __init__(
        self, builder: Builder, name: str, sizes: HeadSizes, kv_heads: Cut, sinks: Tensor | None = None
    ) -> None:
        page = (2, PAGE_SIZE, sizes.kv_heads, sizes.key_dim)  # Keys come before values. This is FlashInfer's NHD.
        self.cache = builder.store(name, Store("token", page, builder.cache_dtype, kv_heads))
        self._sizes = sizes
        self._sinks = sinks
        self._backends = AttentionBackends.of(
            builder,
            sizes._replace(has_sinks=sinks is not None),
            decode=[flashinfer.PagedDecode],
            prefill=[flashinfer.PagedPrefill, cudnn.CudnnRagged],
        )

    def __call__(self, batch: Batch, rotate_and_cache: RotateAndCache, gates: Tensor | None = None) -> Tensor:
        """Return the attended values, which are like the queries. Any `gates` are as `GateHeads` takes them."""
        queries = rotate_and_cache(self.cache, batch.inputs.locations)
        if gates is None:
            return self.attend(batch, queries)
        if batch.bucket.has_prompts or self._backends.decode:
            return batch.run(GateHeads(self.attend(batch, queries), gates))
        return self._decode(batch, queries, torch.empty_like(queries), rows=batch.bucket.rows, gates=gates)

    def attend(self, batch: Batch, queries: Tensor) -> Tensor:
        """Attend to the cache, which holds the step's own keys and values already."""
        attended = torch.empty_like(queries)
        if self._backends.needs_host(batch.bucket):
            batch.on_host(partial(self._attend_by_shape, batch), queries, attended)
            return attended
        self._decode(batch, queries, attended, rows=batch.bucket.rows)
        if batch.bucket.has_prompts:
            batch.run(self._prefill(batch, queries, attended))
        return attended

    def _attend_by_shape(self, batch: Batch, shape: StepShape, queries: Tensor, attended: Tensor) -> None:
        if shape.decodes:
            self._decode(batch, queries, attended, rows=shape.decodes)
        prefill = self._prefill(batch, queries, attended)
        library = self._backends.prefill_for(batch.bucket, shape)
        if not isinstance(library, RaggedLibrary):
            batch.run(prefill.by(library))
        elif shape.long_spans:
            self._prefill_ragged(batch, shape, prefill, library)
        else:
            batch.run(prefill)

    def _decode(
        self, batch: Batch, queries: Tensor, attended: Tensor, rows: int, gates: Tensor | None = None
    ) -> Tensor:
        inputs = batch.inputs
        decode = DecodeAttention(
            queries=queries,
            cache=self.cache,
            table=replace(batch.table, lengths=inputs.decode_lengths),
            most_spans=rows,
            scale=self._sizes.scale,
            into=attended,
            gates=gates,
            drafted=DraftedRows(batch.bucket.width, inputs.visible, inputs.first_pages)
            if batch.bucket.drafts
            else None,
            sinks=self._sinks,
        )
        return batch.run(decode.tiled_for(batch.bucket.rows).by(self._backends.decode))

    def _prefill(self, batch: Batch, queries: Tensor, attended: Tensor) -> PrefillAttention:
        return PrefillAttention(
            queries=queries,
            cache=self.cache,
            table=batch.table,
            most_spans=batch.bucket.most_prefills,
            scale=self._sizes.scale,
            into=attended,
            spans=batch.inputs.prefill_spans,
            sinks=self._sinks,
        )

    def _prefill_ragged(
        self, batch: Batch, shape: StepShape, prefill: PrefillAttention, library: RaggedLibrary
    ) -> None:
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
            shape=shape,
            ragged_multiple=library.multiple,
            scale=prefill.scale,
            lse=lse,
            into=prefill.into,
        )
        batch.run(ragged.by(library))
        if not shape.is_all_ragged(library.multiple):
            batch.run(replace(prefill, ragged_multiple=library.multiple, ragged_lse=lse))
