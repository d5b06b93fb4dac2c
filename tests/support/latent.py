"""Latent attention on random inputs, as the layer composes it, against its definition in float32."""

import torch

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.fp8 import saturated
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import NO_LIBRARIES, batch_of, builder_for, ints
from tests.support.matrices import matrix
from tests.support.parity import relative_error

DEEPSEEK = (512, 128, 64, 128)  # rank, and a head's nope, rope and value widths


def latent_error(
    run,
    dtype,
    heads,
    widths,
    spans,
    *,
    cache_dtype=None,
    kind="plain",
    chunk_pages=512,
    skipped=0,
    libraries=NO_LIBRARIES,
):
    """The worst error of any span, of (cached, new) tokens each. All of the cache that is not in a span is NaN."""
    rank, nope, rope, value = widths
    spec = LatentSpec("", heads, None, rank, nope, value, (nope + rope) ** -0.5, RopeSpec(rope, 1e4), True, False, 1e-6)
    lengths, counts = [cached + new for cached, new in spans], [new for _, new in spans]
    page_counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    pages = skipped + torch.randperm(sum(page_counts), dtype=torch.int32)
    cache = torch.full((skipped + len(pages), PAGE_SIZE, rank + rope), torch.nan, dtype=cache_dtype or dtype)
    entries = [saturated(torch.randn(length, rank + rope), cache.dtype) for length in lengths]
    for written, own in zip(entries, pages.split(page_counts), strict=True):
        position = torch.arange(len(written))
        cache[own[position // PAGE_SIZE], position % PAGE_SIZE] = written

    query_starts, page_starts = (ints([0, *values]).cumsum(0).int() for values in (counts, page_counts))
    table = PageTable(query_starts, ints(lengths), page_starts, pages, max(lengths))
    builder = builder_for(table, dtype, libraries)
    layer = spec.build(builder, "layer")
    layer.cache = cache
    layer.expansion = matrix(kind, dtype, heads * (nope + value), rank)
    layer._chunk_pages = chunk_pages
    batch = batch_of(run, builder, table)
    queries, rotary = (torch.randn(sum(counts), heads, width, dtype=dtype) for width in (nope + rope, rope))
    whole = torch.cat([queries[..., :nope], rotary], dim=-1).float()
    actual = layer.attend(batch, queries, rotary)

    expected = [
        _definition(spec, layer, each, written.float())
        for each, written in zip(whole.split(counts), entries, strict=True)
    ]
    return float(torch.tensor(list(map(relative_error, actual.split(counts), expected))).max())


def _definition(spec, layer, queries, entries):
    expanded = (entries[:, : spec.rank] @ layer.expansion.decoded().T).unflatten(1, (spec.heads, -1))
    shared = entries[:, None, spec.rank :].expand(-1, spec.heads, -1)
    keys, values = torch.cat([expanded[..., : spec.nope_dim], shared], dim=-1), expanded[..., spec.nope_dim :]
    scores = torch.einsum("thd,khd->htk", queries, keys) * spec.scale
    seen = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    return torch.einsum("htk,khd->thd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)


def by_reference(operation):
    operation.reference(out := operation.output())
    return out
