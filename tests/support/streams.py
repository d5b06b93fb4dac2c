"""The operations of several residual streams, of recent rows and of compressed keys, on random inputs."""

from functools import partial
from itertools import accumulate

import torch

from snugllm.kernels.attention.compressed import CompressedAttention, CompressedKeys
from snugllm.kernels.attention.turn import TurnHeads, Turning
from snugllm.kernels.compression.counts import CountKeys, KeyCounts, Reach
from snugllm.kernels.compression.pool import PoolGroups
from snugllm.kernels.compression.slices import StoreSlices, slice_width
from snugllm.kernels.fp8 import FP8
from snugllm.kernels.ngrams import AddConvolved, GateValues, HashNgrams
from snugllm.kernels.recent import KeepRecent, RecentRows, SnapshotRecent, TokenPlaces
from snugllm.kernels.streams.gated import AddToStreams, AverageStreams, GateStreams
from snugllm.kernels.streams.mixed import Mixer, MixStreams
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import ints
from tests.support.matrices import matrix

# These are spans of (cached, new) tokens. Each step ends with a token of padding, or with a rejected draft.
DECODES = [(0, 1), (3, 1), (63, 1), (64, 1), (383, 1)]
MIXED = [(127, 1), (0, 5), (30, 7), (58, 75)]


def _recent(dtype, spans, ring, width, every=1):
    starts = [0, *accumulate(new for _, new in spans)]
    places = TokenPlaces(
        visible=ints([cached + 1 + index for cached, new in spans for index in range(new)] + [0]),
        token_spans=ints([span for span, (_, new) in enumerate(spans) for _ in range(new)] + [0]),
        slots=torch.randperm(len(spans), dtype=torch.int32),
        query_starts=ints(starts),
        has_prompts=starts[-1] > len(spans),
    )
    shapes = [(len(spans), ring, width), (starts[-1] + 1, width)]
    rings, step_rows = (torch.randn(shape) * (4 if dtype == torch.int32 else 1) for shape in shapes)
    return RecentRows(rings.to(dtype), step_rows.to(dtype), places, every)


def _pages(spans):
    """Return where each token's pages start in a shuffled list of them, that list, and each token's location."""
    starts = [0, *accumulate(ceil_div(sum(span), PAGE_SIZE) for span in spans)]
    pages = torch.randperm(starts[-1], dtype=torch.int32)
    tokens = [
        (start, cached + index) for start, (cached, new) in zip(starts, spans, strict=False) for index in range(new)
    ]
    locations = [int(pages[start + at // PAGE_SIZE]) * PAGE_SIZE + at % PAGE_SIZE for start, at in tokens]
    return ints([start for start, _ in tokens] + [0]), pages, ints([*locations, -1])


def _turning(width, rope=0, weighted=True, **form):
    rotations = torch.randn(400, rope) if rope else None
    return Turning(0.1, torch.randn(width) if weighted else None, rotations=rotations)._replace(**form)


def keep_recent(dtype, spans, ring, every=1, cache_dtype=None):
    lengths = ints([sum(span) for span in spans])
    locations = _pages(spans)[2].clamp(min=0)  # A rejected draft keeps its location.
    return KeepRecent(_recent(cache_dtype or dtype, spans, ring, 21, every), locations, lengths)


def snapshot_recent(dtype, ring, every=1):
    return SnapshotRecent(
        rows=_recent(dtype, MIXED, ring, 21, every),
        spans=ints([1, 4]),
        snapshot_rows=ints([-1, -1, 2, 0]),
        snapshot_lengths=ints([0, 0, 32, 64]),
        into=torch.randn(3, ring, 21, dtype=dtype),
    )


def turn_heads(dtype, heads, width, cache_dtype=None, **turning):
    x = torch.randn(3, heads + 2, width, dtype=dtype)[:, 1:-1]
    return TurnHeads(x, ints([7, 0, 399]), _turning(width, **turning), dtype=cache_dtype)


def pool_groups(dtype, spans, width, ratio, gated=True, overlaps=False, row_norm=False, by_token=False, **turning):
    values = (1 + overlaps) * width
    _, pages, locations = _pages(spans)
    return PoolGroups(
        rows=_recent(dtype, spans, ring=(1 + overlaps) * ratio + 16, width=16 + 2 * values),
        first_column=16,
        ratio=ratio,
        turning=Turning() if row_norm else _turning(width, **turning),
        locations=locations,
        into=torch.randn(len(locations) if by_token else len(pages) * PAGE_SIZE // ratio, width, dtype=dtype),
        by_token=by_token,
        position_bias=torch.randn(ratio, values) if gated else None,
        overlaps=overlaps,
        row_norm_weight=torch.randn(width) if row_norm else None,
        row_norm_bias=torch.randn(width) if row_norm else None,
        row_norm_eps=0.1,
    )


def count_keys(dtype, reach):
    return CountKeys(ints([1, 3, 4, 20, 23, 400, 0]), reach, KeyCounts(*(ints([0] * 7) for _ in range(3))))


def store_slices(dtype, spans, width, ratio):
    _, pages, locations = _pages(spans)
    cache = torch.randn(len(pages), slice_width(width, ratio), dtype=dtype)
    return StoreSlices(_recent(dtype, spans, 2, width, every=ratio), locations, cache)


def compressed_attention(dtype, spans, heads, width, ratio=None, window=19, first=0, cache_dtype=None):
    cache_dtype = cache_dtype or dtype
    recent = _recent(cache_dtype, spans, window + 16, width)
    visible = recent.places.visible
    lengths = visible.clamp(max=window) + (visible // ratio if ratio else 0)
    page_starts, pages, _ = _pages(spans)
    compressed = None
    if ratio and ratio > PAGE_SIZE:
        cache = torch.randn(len(pages), 1, slice_width(width, ratio)).to(cache_dtype)
        fresh = _recent(cache_dtype, spans, 2, width, every=ratio)._replace(places=recent.places)
        compressed = CompressedKeys(cache, page_starts, pages, most=400 // ratio, fresh=fresh)
    elif ratio:
        cache = torch.randn(len(pages), PAGE_SIZE // ratio, width).to(cache_dtype)
        compressed = CompressedKeys(cache, page_starts, pages, most=400 // ratio)
    queries = torch.randn(len(visible) - first, heads, width, dtype=dtype)
    return CompressedAttention(
        queries=queries,
        first_token=first,
        lengths=lengths[first:].clone(),
        recent=recent,
        window=window,
        compressed=compressed,
        sinks=torch.randn(heads),
        scale=width**-0.5,
        into=torch.zeros_like(queries),
    )


def mix_streams(dtype, tokens, count, width, logits=None, is_first=False):
    logits = count * (2 + count) if logits is None else logits
    # Weights of a few bits are the same in TF32, which a GPU multiplies them in.
    projection = (torch.randn(logits, count * width) * (count * width) ** -0.5).bfloat16().float()
    return MixStreams(
        streams=torch.randn(tokens, count, width, dtype=dtype),
        result=None if is_first else torch.randn(tokens, width, dtype=dtype),
        shares=torch.rand(tokens, 1 + count, count),
        mixer=Mixer(projection, torch.rand(3) + 0.5, torch.randn(logits)) if logits else None,
        weight=torch.randn(width, dtype=dtype),
        eps=0.1,
        mixing_eps=0.01,
        iterations=5,
    )


def add_to_streams(dtype, width, result):
    results = {
        "none": None,
        "gated": torch.randn(5, width, dtype=dtype),
        "whole": torch.randn(5, 3 * width, dtype=dtype),
    }
    gates = 3 * torch.randn(5, 11, dtype=dtype) if result == "gated" else None
    streams = torch.randn(5, 3, width, dtype=dtype)
    return AddToStreams(streams, results[result], gates if gates is None else gates[:, 8:], streams[0].clone(), eps=0.1)


def average_streams(dtype, width):
    return AverageStreams(torch.randn(5, 3, width, dtype=dtype), torch.randn(5, 3 * width, dtype=dtype))


def gate_streams(dtype, tokens, count, width, rank, kind):
    latents = 6 * torch.randn(tokens, rank + 8, dtype=dtype)
    normed = torch.randn(tokens, count, width, dtype=dtype)
    return GateStreams(normed, latents[:, :rank], matrix(kind, dtype, count * width, rank))


def hash_ngrams(dtype, spans, longest):
    sizes = [20_000_003 + 30 * head for head in range(3 * (longest - 1))]
    tokens = _recent(torch.int32, spans, longest + 16, width=1)
    return HashNgrams(tokens, torch.randint(2**44, (longest,)), ints([0, *accumulate(sizes)]), boundary=2)


def gate_values(dtype, width):
    queries, others = (torch.randn(5, 3, width, dtype=dtype) for _ in range(2))
    return GateValues(queries, torch.randn(5, 3 * width), others[:, 2].clone(), others[0], others[1], eps=0.1)


def add_convolved(dtype, spans, width):
    rows = _recent(dtype, spans, 26, width)
    return AddConvolved(rows, torch.randn(4, width), dilation=3, into=torch.randn_like(rows.step_rows))


_SHORT = [(127, 1), (0, 3), (155, 9)]
_AT_END = {"rope": 6, "first": 16, "interleaved": True}

STREAM_CASES = {
    "keep_recent": partial(keep_recent, spans=MIXED, ring=35),
    "keep_recent-decodes": partial(keep_recent, spans=DECODES, ring=35),
    "keep_recent-groups-fp8": partial(keep_recent, spans=MIXED, ring=2, every=32, cache_dtype=FP8),
    "snapshot_recent": partial(snapshot_recent, ring=35),
    "snapshot_recent-groups": partial(snapshot_recent, ring=2, every=32),
    "turn_heads": partial(turn_heads, heads=5, width=22, **_AT_END),
    "turn_heads-halves": partial(turn_heads, heads=3, width=22, rope=10, zero_centred=True),
    "turn_heads-back": partial(
        turn_heads, heads=3, width=512, rope=64, first=448, eps=None, weighted=False, backwards=True
    ),
    "turn_heads-norm": partial(turn_heads, heads=1, width=1030),
    "pool_groups-overlapping": partial(pool_groups, spans=MIXED, width=22, ratio=4, overlaps=True, **_AT_END),
    "pool_groups-long": partial(pool_groups, spans=DECODES, width=512, ratio=64, by_token=True, **_AT_END),
    "pool_groups-normed": partial(pool_groups, spans=_SHORT, width=20, ratio=2, row_norm=True),
    "pool_groups-mean": partial(pool_groups, spans=DECODES, width=20, ratio=4, gated=False, rope=6, zero_centred=True),
    "count_keys-window": partial(count_keys, reach=Reach(4, most_groups=5, window=19)),
    "count_keys-tokens": partial(count_keys, reach=Reach(4, most_groups=5, reads_tokens=True)),
    "store_slices": partial(store_slices, spans=MIXED, width=22, ratio=32),
    "store_slices-decodes": partial(store_slices, spans=[(64, 1), (16, 1), (368, 1)], width=40, ratio=64),
    "compressed-window": partial(compressed_attention, spans=_SHORT, heads=3, width=22, first=2),
    "compressed-pages": partial(compressed_attention, spans=DECODES, heads=19, width=22, ratio=2, window=70),
    "compressed-slices": partial(compressed_attention, spans=_SHORT, heads=3, width=22, ratio=32),
    "compressed-fp8": partial(compressed_attention, spans=[(383, 1)], heads=64, width=512, ratio=128, cache_dtype=FP8),
    "mix_streams": partial(mix_streams, tokens=3, count=4, width=330),
    "mix_streams-some": partial(mix_streams, tokens=7, count=3, width=130),
    "mix_streams-first": partial(mix_streams, tokens=2, count=3, width=70, is_first=True),
    "mix_streams-many": partial(mix_streams, tokens=66, count=2, width=1100),
    "mix_streams-head": partial(mix_streams, tokens=2, count=3, width=70, logits=3),
    "mix_streams-mean": partial(mix_streams, tokens=2, count=3, width=70, logits=0),
    **{
        f"add_to_streams-{each}": partial(add_to_streams, width=530, result=each) for each in ("none", "gated", "whole")
    },
    "gate_streams": partial(gate_streams, tokens=3, count=3, width=37, rank=70, kind="plain"),
    "average_streams": partial(average_streams, width=530),
    "gate_streams-blocks": partial(gate_streams, tokens=1, count=4, width=70, rank=160, kind="q8_0"),
    "hash_ngrams": partial(hash_ngrams, spans=MIXED, longest=3),
    "hash_ngrams-decodes": partial(hash_ngrams, spans=DECODES, longest=4),
    "gate_values": partial(gate_values, width=530),
    "add_convolved": partial(add_convolved, spans=[(127, 1), (0, 5), (7, 12)], width=70),
}
