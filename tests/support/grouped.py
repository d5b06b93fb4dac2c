"""Grouped-query attention on random inputs, as its blocks compose it, against its definition."""

import torch

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.fp8 import saturated
from snugllm.model.blocks.paged_kv import PagedKv
from snugllm.model.blocks.ring_kv import RingKv
from snugllm.model.libraries.library import HeadSizes
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import NO_LIBRARIES, batch_of, builder_for, ints
from tests.support.operations import attention
from tests.support.parity import relative_error


def grouped_error(run, dtype, heads, kv_heads, head_dim, spans, libraries):
    """Return the worst error of any span, as the block divides the work between Triton and the libraries."""
    whole = attention(dtype, heads, kv_heads, head_dim, spans)
    builder = builder_for(whole.table, dtype, libraries)
    kv = PagedKv(builder, "attention", HeadSizes(heads, kv_heads, head_dim, head_dim, whole.scale), Cut.of(kv_heads))
    kv.cache = whole.cache
    actual = kv.attend(batch_of(run, builder, whole.table), whole.queries)
    whole.reference(whole.into)
    counts = [new for _, new in spans]
    return _worst(actual.split(counts), whole.into.split(counts))


def window_error(run, dtype, heads, kv_heads, head_dim, window, spans, cache_dtype=None, sinks=False):
    """Return the worst error of any span of (cached, new) tokens, and check what each leaves in its ring.

    All of the rings that no request has written is NaN.
    """
    lengths = [cached + new for cached, new in spans]
    counts = [new for _, new in spans]
    page_counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    query_starts, page_starts = (ints([0, *values]).cumsum(0).int() for values in (counts, page_counts))
    table = PageTable(query_starts, ints(lengths), page_starts, ints([0] * sum(page_counts)), max(lengths))
    builder = builder_for(table, dtype, NO_LIBRARIES, cache_dtype)
    scale = 2 * head_dim**-0.5
    sinks = 3 + 2 * torch.randn(heads) if sinks else None
    sizes = HeadSizes(heads, kv_heads, head_dim, head_dim, scale)
    kv = RingKv(builder, "attention", sizes, Cut.of(kv_heads), window, sinks)
    kv.cache.copy_(torch.full(kv.cache.shape, torch.nan))
    ring_size = ceil_div(window, PAGE_SIZE) * PAGE_SIZE

    def ring_places(slot, length):
        positions = torch.arange(max(0, length - window), length)
        locations = slot * ring_size + positions % window
        return positions, (locations // PAGE_SIZE, slice(None), locations % PAGE_SIZE)

    entries = [saturated(torch.randn(length, 2, kv_heads, head_dim), kv.cache.dtype) for length in lengths]
    for slot, (cached, _) in enumerate(spans):
        positions, places = ring_places(slot, cached)
        kv.cache[places] = entries[slot][positions]
    queries = torch.randn(sum(counts), heads, head_dim, dtype=dtype)
    new_entries = torch.cat([each[-new:].float() for each, new in zip(entries, counts, strict=True)])

    def cache_without_rotating(cache, locations):
        real = locations >= 0
        cache[locations[real] // PAGE_SIZE, :, locations[real] % PAGE_SIZE] = new_entries[real].to(cache.dtype)
        return queries

    actual = kv(batch_of(run, builder, table), cache_without_rotating)
    for slot, length in enumerate(lengths):
        positions, places = ring_places(slot, length)
        assert torch.equal(kv.cache[places].float(), entries[slot][positions].float())
    expected = [
        _in_window(own.float(), each.float(), scale, window, sinks)
        for own, each in zip(queries.split(counts), entries, strict=True)
    ]
    return _worst(actual.split(counts), expected)


def _in_window(queries, entries, scale, window, sinks):
    keys, values = entries.repeat_interleave(queries.shape[1] // entries.shape[2], dim=2).unbind(1)
    scores = torch.einsum("thd,khd->htk", queries, keys) * scale
    cached = len(keys) - len(queries)
    seen = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(cached).triu(cached - window + 1)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    return torch.einsum("htk,khd->thd", scores.softmax(-1)[..., : len(keys)], values)


def _worst(actual, expected):
    """A NaN is the worst."""
    return float(torch.tensor(list(map(relative_error, actual, expected))).max())
