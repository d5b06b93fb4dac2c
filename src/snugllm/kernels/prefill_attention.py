"""Attention for spans of many tokens, over whatever prefix each has in the cache."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import PIPELINES, Choices, Launch, Launcher, doublings, shrinking, size_class
from snugllm.kernels.paged_attention import PagedAttention, attend_keys
from snugllm.kernels.softmax import LOG2_E
from snugllm.spec.plan import Tile

PREFILL_CHOICES: Choices = {"BLOCK_ROWS": doublings(16, 128), "BLOCK_KEYS": doublings(16, 128), **PIPELINES}


class PrefillAttention(PagedAttention):
    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, shape, table = len(out), self.constants, self.table
        cache = readable(self.cache, launcher.gpu)
        inputs = (self.queries, cache, table.query_starts, table.lengths, table.page_starts, table.pages)
        launcher(
            Launch(
                _prefill_attention,
                grid=lambda tile: (
                    (tokens * shape["GROUP"] // tile["BLOCK_ROWS"] + len(self.spans)) * shape["KV_HEADS"],
                ),
                args=(out, *inputs, self.spans.start, self.spans.stop, self.scale * LOG2_E),
                constants=shape,
                tiles=_tiles(size_class(tokens), shape["BLOCK_DIM"], out.itemsize),
                size_class=size_class(tokens),
                choices=PREFILL_CHOICES,
            )
        )


def _tiles(tokens: int, block_dim: int, item_size: int) -> Iterator[Tile]:
    if item_size == 4:  # float32 has no matrix instructions, and a large tile would spill
        best = {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
    elif tokens <= 512 or block_dim > 128:
        best = {"BLOCK_ROWS": 64, "BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 3}
    else:
        best = {"BLOCK_ROWS": 128, "BLOCK_KEYS": 128, "num_warps": 8, "num_stages": 3}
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


@triton.jit(do_not_specialize=["first_span", "end_span"])
def _prefill_attention(
    out: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    first_span: int,
    end_span: int,
    scale_log2: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes a block of one span's rows. A row is a token's query head; all share one KV head."""
    kv_head = tl.program_id(0) % KV_HEADS
    # Late blocks have the most keys, so they start first.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, GROUP, BLOCK_ROWS)
    if (first_row < 0) | (first_row >= tokens * GROUP):
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    head = (first_token + row // GROUP).to(tl.int64) * KV_HEADS * GROUP + kv_head * GROUP + row % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = head[:, None] * HEAD_DIM + dim
    inside = (row < tokens * GROUP)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + offsets, inside, 0.0)

    prefix = tl.load(lengths + span) - tokens
    end = prefix + tl.minimum((first_row + BLOCK_ROWS - 1) // GROUP + 1, tokens)
    seen_by_all = (prefix + first_row // GROUP) // BLOCK_KEYS * BLOCK_KEYS
    total = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    peak = tl.full((BLOCK_ROWS,), -float("inf"), tl.float32)
    for diagonal in tl.static_range(2):
        total, mass, peak = attend_keys(
            total,
            mass,
            peak,
            query,
            prefix + row // GROUP,
            cache + kv_head * HEAD_DIM,
            pages + tl.load(page_starts + span),
            seen_by_all if diagonal else 0,
            end if diagonal else seen_by_all,
            scale_log2,
            KV_HEADS,
            HEAD_DIM,
            PAGE_SIZE,
            BLOCK_DIM,
            BLOCK_KEYS,
            MASKED=diagonal,
        )
    tl.store(out + offsets, total / mass[:, None], inside)
