"""For attention to a sliding window, keys and values are a ring for each request.

Position p has the entry p % window of its slot's ring. The ring is laid out in pages, and the order of keys does not
matter to a softmax, so a decode is ordinary paged attention to the ring's written entries. A prefill would overwrite
keys that its first tokens still need. So its new keys wait in the workspace, and enter the ring afterwards.
In between, a prefill that passes a snapshot's position fills that snapshot from both.

A row with drafts is attended like a prefill, and only its accepted tokens enter the ring.
"""

import torch
from torch import Tensor

from snugllm.kernels.attention.decode import DecodeAttention
from snugllm.kernels.attention.gates import GateHeads
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.attention.prefill import PrefillAttention, Window
from snugllm.kernels.attention.ring_copies import CopyToRings, SnapshotRings
from snugllm.kernels.attention.rings import FindRings, RingPlaces
from snugllm.model.batch import Batch
from snugllm.model.blocks.paged_kv import RotateAndCache
from snugllm.model.builder import Builder
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import HeadSizes
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE


class _RingTables:
    """All the blocks with one size of window share these, which are filled once a step."""

    def __init__(self, builder: Builder, window: int) -> None:
        limits = builder.limits
        slots = limits.max_num_seqs
        self.window = window
        self.ring_pages = ceil_div(window, PAGE_SIZE)
        self.places = RingPlaces(
            locations=builder.table(limits.max_num_batched_tokens),
            lengths=builder.table(slots),
            page_starts=builder.table(slots),
        )
        # This table counts up from 0. It lists all the rings' pages, and all the locations in a step's own cache.
        self.counting = builder.table(max(slots * self.ring_pages, limits.max_num_batched_tokens))
        torch.arange(len(self.counting), out=self.counting)
        builder.preludes.append(lambda batch: self._fill(batch, batch.inputs.lengths))
        builder.postludes.append(lambda batch: self._fill(batch, batch.inputs.decode_lengths))

    def page_table(self, batch: Batch, lengths: Tensor) -> PageTable:
        return PageTable(
            query_starts=batch.table.query_starts,
            lengths=lengths,
            page_starts=self.places.page_starts,
            pages=self.counting,
            max_length=self.window,
        )

    def _fill(self, batch: Batch, lengths: Tensor) -> None:
        inputs = batch.inputs
        batch.run(
            FindRings(
                visible=inputs.visible,
                token_spans=inputs.token_spans,
                lengths=lengths,
                decode_lengths=inputs.decode_lengths,
                slots=inputs.slots,
                window=self.window,
                into=self.places,
            )
        )


class RingKv:
    def __init__(
        self, builder: Builder, name: str, sizes: HeadSizes, kv_heads: Cut, window: int, sinks: Tensor | None = None
    ) -> None:
        self._tables = builder.shared((_RingTables, window), lambda: _RingTables(builder, window))
        ring = (self._tables.ring_pages, 2, PAGE_SIZE, sizes.kv_heads, sizes.key_dim)
        self.cache = builder.store(name, Store("request", ring, builder.cache_dtype, kv_heads)).flatten(0, 1)
        self._snapshots = builder.stores[name].snapshots
        self._scale = sizes.scale
        self._sinks = sinks
        sizes = sizes._replace(window=window, has_sinks=sinks is not None)
        AttentionBackends.of(builder, sizes, decode=[], prefill=[])  # No library reads a ring.
        if builder.limits.drafts:
            pages = ceil_div(builder.limits.most_samples, PAGE_SIZE)
            self._unaccepted = builder.arena.take("drafts", (pages, *ring[1:]), builder.cache_dtype).zero_()
            builder.postludes.append(self._keep_accepted)

    def __call__(self, batch: Batch, rotate_and_cache: RotateAndCache, gates: Tensor | None = None) -> Tensor:
        """Return the attended values, which are like the queries. Any `gates` are as `GateHeads` takes them."""
        tokens = batch.bucket.tokens
        locations = self._tables.places.locations[:tokens]
        if batch.bucket.drafts:
            queries = rotate_and_cache(self._unaccepted, self._tables.counting[:tokens])
            attended = self._prefill(batch, queries, self._unaccepted, batch.inputs.decode_spans, batch.bucket.rows)
            return _gated(batch, attended, gates)
        if not batch.bucket.has_prompts:
            queries = rotate_and_cache(self.cache, locations)
            return self._decode(batch, queries, torch.empty_like(queries), gates)

        step_cache = self.cache.new_empty(ceil_div(tokens, PAGE_SIZE), *self.cache.shape[1:])
        queries = rotate_and_cache(step_cache, self._tables.counting[:tokens])
        attended = self._prefill(batch, queries, step_cache, batch.inputs.prefill_spans, batch.bucket.most_prefills)
        if self._snapshots is not None:
            self._take_snapshots(batch, step_cache, self._snapshots.flatten(0, 1))
        batch.run(CopyToRings(step_cache, locations, into=self.cache))
        self._decode(batch, queries, attended)
        return _gated(batch, attended, gates)

    def _keep_accepted(self, batch: Batch) -> None:
        batch.run(CopyToRings(self._unaccepted, self._tables.places.locations[: batch.bucket.tokens], into=self.cache))

    def _take_snapshots(self, batch: Batch, step_cache: Tensor, snapshots: Tensor) -> None:
        batch.run(
            SnapshotRings(
                rings=self.cache,
                step_cache=step_cache,
                table=self._tables.page_table(batch, batch.table.lengths),
                spans=batch.inputs.prefill_spans,
                snapshot_rows=batch.inputs.snapshot_rows,
                snapshot_lengths=batch.inputs.snapshot_lengths,
                window=self._tables.window,
                into=snapshots,
            )
        )

    def _decode(self, batch: Batch, queries: Tensor, attended: Tensor, gates: Tensor | None = None) -> Tensor:
        return batch.run(
            DecodeAttention(
                queries=queries,
                cache=self.cache,
                table=self._tables.page_table(batch, self._tables.places.lengths),
                most_spans=batch.bucket.rows,
                scale=self._scale,
                into=attended,
                gates=gates,
                sinks=self._sinks,
            )
        )

    def _prefill(self, batch: Batch, queries: Tensor, step_cache: Tensor, spans: Tensor, most_spans: int) -> Tensor:
        return batch.run(
            PrefillAttention(
                queries=queries,
                cache=self.cache,
                table=self._tables.page_table(batch, batch.table.lengths),
                most_spans=most_spans,
                scale=self._scale,
                into=torch.empty_like(queries),
                spans=spans,
                window=Window(self._tables.window, step_cache),
                sinks=self._sinks,
            )
        )


def _gated(batch: Batch, attended: Tensor, gates: Tensor | None) -> Tensor:
    return attended if gates is None else batch.run(GateHeads(attended, gates))
