"""Attention for spans of many tokens, over whatever prefix each has in the cache.

Where a step's tokens are too few to fill the GPU, a long prefix is split between programs. Each leaves its own
result, and a second launch averages them by their share of the softmax.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.paged import PagedAttention, attend_keys
from snugllm.kernels.attention.ragged import square_of
from snugllm.kernels.attention.softmax import LOG2_E
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import PIPELINES, Choices, Launch, Launcher, Tile, doublings, shrinking, size_class
from snugllm.spec.step import SHORT_SPAN

PREFILL_CHOICES: Choices = {"BLOCK_ROWS": doublings(16, 128), "BLOCK_KEYS": doublings(16, 128), **PIPELINES}

_ROWS_AT_ONCE = 256  # that one multiprocessor works on
_MOST_SPLITS = 32
_SPLIT_KEYS = tl.constexpr(512)  # at least


@dataclass
class PrefillAttention(PagedAttention):
    """With a `granule`, it resumes from the `RaggedAttention` that wrote `into` and `ragged_lse`."""

    granule: int = 0
    ragged_lse: Tensor | None = None

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, heads, width), shape, table = out.shape, self.constants, self.table
        room = _ROWS_AT_ONCE * launcher.gpu.multiprocessors // heads
        splits = max(1, min(_MOST_SPLITS, room // max(tokens - self.spans.start, SHORT_SPAN)))
        buffers = (out, out.new_empty(room, heads, width), out.new_empty(room, heads, dtype=torch.float32))
        places = (table.query_starts, table.lengths, self.spans.start, self.spans.stop, splits)
        inputs = (self.queries, readable(self.cache, launcher.gpu), table.page_starts, table.pages)
        launcher(
            Launch(
                _prefill_attention,
                grid=lambda tile: (
                    (tokens * shape["GROUP"] // tile["BLOCK_ROWS"] + len(self.spans)) * shape["KV_HEADS"],
                    splits,
                ),
                args=(*buffers, *places, *inputs, self.ragged_lse, self.scale * LOG2_E),
                constants={**shape, "GRANULE": self.granule},
                tiles=_tiles(size_class(tokens), shape["BLOCK_DIM"], out.itemsize),
                size_class=size_class(tokens),
                choices=PREFILL_CHOICES,
            )
        )
        if splits > 1:
            launcher(
                Launch(
                    _merge_prefixes,
                    grid=lambda tile: (tokens * heads // tile["BLOCK_ROWS"] + len(self.spans),),
                    args=(*buffers, *places),
                    constants={"HEADS": heads, "HEAD_DIM": width, "BLOCK_DIM": shape["BLOCK_DIM"]},
                    tiles=[{"BLOCK_ROWS": 8, "num_warps": 4}],
                )
            )


def _tiles(tokens: int, block_dim: int, item_size: int) -> Iterator[Tile]:
    if item_size == 4:  # float32 has no matrix instructions, and a large tile would spill
        best = {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
    elif tokens <= 512 or block_dim > 128:
        best = {"BLOCK_ROWS": 64, "BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 3}
    else:
        best = {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 5}
    return shrinking(best, BLOCK_KEYS=16, BLOCK_ROWS=16)


@triton.jit
def _first_block(
    query_starts: tl.tensor, span: int, first_span: int, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """Each span gets one spare block, so that its first follows from where its queries start."""
    return tl.load(query_starts + span) * GROUP // BLOCK_ROWS + span - first_span


@triton.jit
def find_rows(
    query_starts: tl.tensor, block: int, first_span: int, end_span: int, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's span, the span's first token and its count of them, and the block's first row, maybe outside it."""
    span, above = first_span, end_span
    while above - span > 1:
        middle = (span + above) // 2
        reached = _first_block(query_starts, middle, first_span, GROUP, BLOCK_ROWS) <= block
        span, above = tl.where(reached, middle, span), tl.where(reached, above, middle)
    first_token = tl.load(query_starts + span)
    first_row = (block - _first_block(query_starts, span, first_span, GROUP, BLOCK_ROWS)) * BLOCK_ROWS
    return span, first_token, tl.load(query_starts + span + 1) - first_token, first_row


@triton.jit
def _split_count(prefix: tl.tensor, splits: int) -> tl.tensor:
    return tl.maximum(tl.minimum(prefix // _SPLIT_KEYS, splits), 1)


@triton.jit(do_not_specialize=["first_span", "end_span", "splits"])
def _prefill_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_span: int,
    end_span: int,
    splits: int,
    queries: tl.tensor,
    cache: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    ragged_lse: tl.tensor,
    scale_log2: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    GRANULE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one split for a block of one span's rows. A row is a token's query head, all of one KV head."""
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    # Late blocks have the most keys, so they start first.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, GROUP, BLOCK_ROWS)
    prefix = tl.load(lengths + span) - tokens
    count, keys = _split_count(prefix, splits), prefix + tokens - square_of(tokens, GRANULE)
    if (first_row < 0) | (first_row >= tokens * GROUP) | (split >= count) | (keys == 0):
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    head = (first_token + row // GROUP).to(tl.int64) * KV_HEADS * GROUP + kv_head * GROUP + row % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (row < tokens * GROUP)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + head[:, None] * HEAD_DIM + dim, inside, 0.0)

    blocks = tl.minimum(prefix + first_row // GROUP, keys) // BLOCK_KEYS  # that every row sees whole
    start, seen_by_all = blocks * split // count * BLOCK_KEYS, blocks * (split + 1) // count * BLOCK_KEYS
    end = tl.where(
        split == count - 1, tl.minimum(prefix + (first_row + BLOCK_ROWS - 1) // GROUP + 1, keys), seen_by_all
    )
    total = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    peak = tl.full((BLOCK_ROWS,), -float("inf"), tl.float32)
    if GRANULE:  # The square counts as one key, of weight 1 at its log-sum-exp.
        resumed = (split == 0) & (prefix + row // GROUP >= keys) & (row < tokens * GROUP)
        total += tl.load(out + head[:, None] * HEAD_DIM + dim, resumed[:, None] & inside, 0.0)
        mass, peak = mass + 1, tl.load(ragged_lse + head, resumed, -float("inf"))
    for diagonal in tl.static_range(2):
        total, mass, peak = attend_keys(
            total,
            mass,
            peak,
            query,
            tl.minimum(prefix + row // GROUP, keys - 1),
            cache + kv_head * HEAD_DIM,
            pages + tl.load(page_starts + span),
            seen_by_all if diagonal else start,
            end if diagonal else seen_by_all,
            scale_log2,
            KV_HEADS,
            HEAD_DIM,
            PAGE_SIZE,
            BLOCK_DIM,
            BLOCK_KEYS,
            MASKED=diagonal,
        )
    if count > 1:
        out, head = partials, (head - first_span * KV_HEADS * GROUP) * splits + split
        tl.store(lse + head, peak + tl.log2(mass), row < tokens * GROUP)
    tl.store(out + head[:, None] * HEAD_DIM + dim, total * (1 / mass)[:, None], inside)


@triton.jit(do_not_specialize=["first_span", "end_span", "splits"])
def _merge_prefixes(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_span: int,
    end_span: int,
    splits: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, HEADS, BLOCK_ROWS)
    count = _split_count(tl.load(lengths + span) - tokens, splits)
    if (first_row < 0) | (first_row >= tokens * HEADS) | (count == 1):
        return
    head = first_token * HEADS + tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), tokens * HEADS - 1)[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    total, mass = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32), tl.zeros((BLOCK_ROWS, 1), tl.float32)
    peak = tl.full((BLOCK_ROWS, 1), -float("inf"), tl.float32)
    for split in tl.range(count, num_stages=4):
        place = (head - first_span * HEADS) * splits + split
        row_lse, partial = tl.load(lse + place), tl.load(partials + place * HEAD_DIM + dim, dim < HEAD_DIM, 0.0)
        new_peak = tl.maximum(peak, row_lse)
        share, decay = tl.exp2(row_lse - new_peak), tl.exp2(peak - new_peak)
        total, mass, peak = total * decay + partial.to(tl.float32) * share, mass * decay + share, new_peak
    tl.store(out + head * HEAD_DIM + dim, total / mass, dim < HEAD_DIM)
