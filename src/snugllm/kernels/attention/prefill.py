"""This is attention for spans of many tokens, over whatever prefix each has in the cache.

Where a step's tokens are too few to fill the GPU, a long prefix is split between programs. Each leaves its own
result, and a second launch averages them by their share of the softmax.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.attention.paged import PagedAttention, attend_keys
from snugllm.kernels.attention.ragged import ragged_length
from snugllm.kernels.attention.rings import attend_window_keys
from snugllm.kernels.attention.softmax import LOG2_E, start_with_sinks
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import (
    PIPELINES,
    Choices,
    Launch,
    Launcher,
    Tile,
    coarse_class,
    doublings,
    present,
    shrinking,
)

PREFILL_CHOICES: Choices = {"BLOCK_ROWS": doublings(16, 128), "BLOCK_KEYS": doublings(16, 128), **PIPELINES}

_ROWS_AT_ONCE = 256  # that one multiprocessor works on
_SHORT_WINDOW = 256
_MOST_SPLITS = tl.constexpr(32)
_SPARE_BLOCKS = tl.constexpr(64)  # Each span takes one in each split.
_SPLIT_KEYS = tl.constexpr(512)  # at least
_BELOW_ANY_SCORE = tl.constexpr(-1e30)


class Window(NamedTuple):
    """With a window, a span's pages are a ring of its cached keys, and its new keys are not in there yet."""

    size: int
    step_cache: Tensor  # like the cache; a token's location in it is its index in the step


@dataclass
class PrefillAttention(PagedAttention):
    """With a `ragged_multiple`, it resumes from the `RaggedAttention` that wrote `into` and `ragged_lse`."""

    spans: Tensor  # int32: the first span that it takes, and the end of them
    ragged_multiple: int = 0
    ragged_lse: Tensor | None = None
    window: Window | None = None

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def present_spans(self) -> range:
        return range(*self.spans[:2].tolist())

    def _attend_span(self, out: Tensor, tokens: slice, span: int, length: int) -> None:
        if self.window is None:
            super()._attend_span(out, tokens, span, length)
            return
        size, step_cache = self.window
        page_size = self.cache.shape[2]
        prefix = length - (tokens.stop - tokens.start)
        ring = int(self.table.pages[self.table.page_starts[span]]) * page_size
        cached = ring + torch.arange(max(0, prefix - size), prefix, device=out.device) % size
        new = torch.arange(tokens.start, tokens.stop, device=out.device)

        def gather(part: int) -> Tensor:
            old_entries = self.cache[cached // page_size, part, cached % page_size]
            new_entries = step_cache[new // page_size, part, new % page_size]
            return torch.cat([old_entries.float(), new_entries.float()])

        self._attend(out[tokens], self.queries[tokens], keys=gather(0), values=gather(1), window=size)

    @property
    def _most_keys(self) -> int:
        if self.window is None:
            return super()._most_keys
        return 2 * (self.window.size + len(self.queries))  # Joining the two parts copies them once more.

    def native(self, out: Tensor) -> None:
        table = self.table
        _, _, page_size, kv_heads, head_dim = self.cache.shape
        native.call(
            "prefill_attention",
            out=out,
            queries=self.queries,
            step_cache=self.window.step_cache if self.window else None,
            sinks=self.sinks,
            spans=self.spans,
            query_starts=table.query_starts,
            lengths=table.lengths,
            page_starts=table.page_starts,
            pages=table.pages,
            cache=self.cache,
            page_size=page_size,
            kv_heads=kv_heads,
            head_dim=head_dim,
            heads=out.shape[1],
            window=self.window.size if self.window else 0,
            scale=self.scale,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, width = out.shape
        constants = {**self.constants, "RAGGED_MULTIPLE": self.ragged_multiple}
        room = _ROWS_AT_ONCE * launcher.gpu.multiprocessors // heads  # in tokens
        tiled_for = coarse_class(tokens)
        may_split = self.window is None and 2 * (tokens - self.most_spans) <= room
        window_args = {}
        if self.window:
            constants["WINDOW"] = self.window.size
            window_args["step_cache"] = readable(self.window.step_cache, launcher.gpu)
        results = {
            "out": out,
            "partials": out.new_empty(room, heads, width),
            "lse": out.new_empty(room, heads, dtype=torch.float32),
            "query_starts": self.table.query_starts,
            "lengths": self.table.lengths,
            "spans": self.spans,
            "room": room if may_split else 0,
        }

        def grid(tile: Tile) -> tuple[int]:
            blocks = tokens * constants["GROUP"] // tile["BLOCK_ROWS"] + self.most_spans
            if may_split:  # `_most_splits` keeps the tokens of all splits within the room.
                blocks = max(blocks, room * constants["GROUP"] // tile["BLOCK_ROWS"] + _SPARE_BLOCKS.value)
            return (blocks * constants["KV_HEADS"],)

        launcher(
            Launch(
                _prefill_attention,
                grid=grid,
                args={
                    **results,
                    "queries": self.queries,
                    "cache": readable(self.cache, launcher.gpu),
                    "page_starts": self.table.page_starts,
                    "pages": self.table.pages,
                    "ragged_lse": self.ragged_lse,
                    "scale_log2": self.scale * LOG2_E,
                    **window_args,
                    **present(sinks=self.sinks),
                },
                constants=constants,
                tiles=_tiles(tiled_for, constants["BLOCK_DIM"], out.itemsize, window=constants.get("WINDOW", 0)),
                size_class=tiled_for,
                choices=PREFILL_CHOICES,
            )
        )
        if may_split:
            launcher(
                Launch(
                    _merge_prefixes,
                    grid=lambda tile: (min(tokens, room // 2) * heads // tile["BLOCK_ROWS"] + self.most_spans,),
                    args=results,
                    constants={"HEADS": heads, "HEAD_DIM": width, "BLOCK_DIM": constants["BLOCK_DIM"]},
                    tiles=[{"BLOCK_ROWS": 8, "num_warps": 4}],
                )
            )


def _tiles(tokens: int, block_dim: int, item_size: int, window: int) -> Iterator[Tile]:
    def tile(*, rows: int, keys: int, warps: int, stages: int) -> Tile:
        return {"BLOCK_ROWS": rows, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": stages}

    if item_size == 4:  # float32 has no matrix instructions, and a large tile would spill.
        best = tile(rows=32, keys=16, warps=4, stages=2)
    elif block_dim > 256:  # The sums of 64 rows take half of all registers, and must be spread over 8 warps.
        yield tile(rows=64, keys=32, warps=8, stages=2 if window else 3)
        best = tile(rows=32, keys=32, warps=8, stages=3)
    elif block_dim > 128:
        if tokens > 512:
            yield tile(rows=128, keys=64, warps=8, stages=2 if window else 3)
        best = tile(rows=64, keys=32, warps=4, stages=3 if window else 5)
    elif 0 < window <= _SHORT_WINDOW:  # Small blocks cover few keys outside it, and many share a multiprocessor.
        best = tile(rows=64, keys=32, warps=4, stages=3)
    elif tokens <= 512:
        best = tile(rows=64, keys=64, warps=4, stages=3)
    else:  # With narrow heads the softmax costs as much as the products, and two programs overlap them.
        best = tile(rows=128, keys=64, warps=8 if block_dim > 64 else 4, stages=5)
    yield from shrinking(best, BLOCK_KEYS=16, BLOCK_ROWS=16)


@triton.jit
def _first_block(
    query_starts: tl.tensor, span: int, first_span: int, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """Each span gets one spare block, so that its first follows from where its queries start."""
    tokens_before = tl.load(query_starts + span) - tl.load(query_starts + first_span)
    return tokens_before * GROUP // BLOCK_ROWS + span - first_span


@triton.jit
def find_rows(
    query_starts: tl.tensor, block: int, first_span: int, end_span: int, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a block's span, the span's first token and count of tokens, and the block's first row in the span.

    The first row of a spare block is outside the span.
    """
    span = first_span
    above = end_span
    while above - span > 1:
        middle = (span + above) // 2
        reached = _first_block(query_starts, middle, first_span, GROUP, BLOCK_ROWS) <= block
        span = tl.where(reached, middle, span)
        above = tl.where(reached, above, middle)
    first_token = tl.load(query_starts + span)
    first_row = (block - _first_block(query_starts, span, first_span, GROUP, BLOCK_ROWS)) * BLOCK_ROWS
    return span, first_token, tl.load(query_starts + span + 1) - first_token, first_row


@triton.jit
def _head_of(
    row: tl.tensor, first_token: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """Return a row's index among the query heads of all the step's tokens."""
    return (first_token + row // GROUP).to(tl.int64) * KV_HEADS * GROUP + kv_head * GROUP + row % GROUP


@triton.jit
def _most_splits(query_starts: tl.tensor, first_span: tl.tensor, end_span: tl.tensor, room: int) -> tl.tensor:
    """Return the number of splits that every span may have, if the partial results have `room` for so many tokens."""
    tokens = tl.maximum(tl.load(query_starts + end_span) - tl.load(query_starts + first_span), 1)
    by_blocks = _SPARE_BLOCKS // (end_span - first_span + 1)
    return tl.maximum(tl.minimum(tl.minimum(room // tokens, by_blocks), _MOST_SPLITS), 1)


@triton.jit
def _split_count(prefix: tl.tensor, splits: int) -> tl.tensor:
    return tl.maximum(tl.minimum(prefix // _SPLIT_KEYS, splits), 1)


@triton.jit(do_not_specialize=["room"])
def _prefill_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    spans: tl.tensor,
    room: int,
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
    RAGGED_MULTIPLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    step_cache: tl.tensor = None,
    WINDOW: tl.constexpr = 0,
    sinks: tl.tensor = None,
) -> None:
    """A program takes one split for a block of one span's rows. A row is a token's query head, all of one KV head."""
    kv_head = tl.program_id(0) % KV_HEADS
    first_span = tl.load(spans)
    end_span = tl.load(spans + 1)
    splits = _most_splits(query_starts, first_span, end_span, room)
    split = tl.program_id(0) // KV_HEADS % splits
    # Late blocks have the most keys, so they start first.
    end_block = _first_block(query_starts, end_span, first_span, GROUP, BLOCK_ROWS)
    block = end_block - 1 - tl.program_id(0) // KV_HEADS // splits
    if block < 0:
        return
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, GROUP, BLOCK_ROWS)
    prefix = tl.load(lengths + span) - tokens
    split_count = _split_count(prefix, splits)
    keys = prefix + tokens - ragged_length(tokens, RAGGED_MULTIPLE)
    if (first_row < 0) | (first_row >= tokens * GROUP) | (split >= split_count) | (keys == 0):
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    # Rows past the span repeat its last. The results' addresses so differ from these, and hold no registers meanwhile.
    source = _head_of(tl.minimum(row, tokens * GROUP - 1), first_token, kv_head, GROUP, KV_HEADS)
    query = tl.load(queries + source[:, None] * HEAD_DIM + dim, mask=dim < HEAD_DIM, other=0.0)

    first_position = prefix + first_row // GROUP
    block_end = tl.minimum(prefix + (first_row + BLOCK_ROWS - 1) // GROUP + 1, keys)
    last_visible = tl.minimum(prefix + row // GROUP, keys - 1)
    span_pages = pages + tl.load(page_starts + span)
    acc = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    exp_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    running_max = tl.full((BLOCK_ROWS,), _BELOW_ANY_SCORE if WINDOW else -float("inf"), tl.float32)
    if sinks is not None:  # No library takes part in such attention.
        own_sinks = tl.load(sinks + kv_head * GROUP + row % GROUP)
        exp_sum, running_max = start_with_sinks(exp_sum, running_max, own_sinks, is_first=split == 0)
    if RAGGED_MULTIPLE:  # The ragged part counts as one key, of weight 1 at its log-sum-exp.
        resumed = (split == 0) & (prefix + row // GROUP >= keys) & (row < tokens * GROUP)
        acc += tl.load(out + source[:, None] * HEAD_DIM + dim, mask=resumed[:, None] & (dim < HEAD_DIM), other=0.0)
        exp_sum += 1
        running_max = tl.load(ragged_lse + source, mask=resumed, other=-float("inf"))

    if WINDOW:  # The keys in the ring come first, and then the step's own.
        oldest = tl.maximum(first_position - WINDOW + 1, 0)
        for is_new in tl.static_range(2):
            acc, exp_sum, running_max = attend_window_keys(
                acc=acc,
                exp_sum=exp_sum,
                running_max=running_max,
                queries=query,
                positions=last_visible,
                head_cache=(step_cache if is_new else cache) + kv_head * HEAD_DIM,
                origin=first_token - prefix if is_new else tl.load(span_pages) * PAGE_SIZE,
                start=tl.maximum(oldest, prefix) if is_new else oldest,
                end=block_end if is_new else prefix,
                scale_log2=scale_log2,
                KV_HEADS=KV_HEADS,
                HEAD_DIM=HEAD_DIM,
                PAGE_SIZE=PAGE_SIZE,
                BLOCK_DIM=BLOCK_DIM,
                BLOCK_KEYS=BLOCK_KEYS,
                WINDOW=WINDOW,
                WRAPS=is_new == 0,
            )
    else:  # The blocks of keys that every row sees whole come first, and need no mask. Then comes the diagonal.
        whole_blocks = tl.minimum(first_position, keys) // BLOCK_KEYS
        start = whole_blocks * split // split_count * BLOCK_KEYS
        seen_by_all = whole_blocks * (split + 1) // split_count * BLOCK_KEYS
        end = tl.where(split == split_count - 1, block_end, seen_by_all)
        for diagonal in tl.static_range(2):
            acc, exp_sum, running_max = attend_keys(
                acc=acc,
                exp_sum=exp_sum,
                running_max=running_max,
                queries=query,
                last_visible=last_visible,
                head_cache=cache + kv_head * HEAD_DIM,
                pages=span_pages,
                start=seen_by_all if diagonal else start,
                end=end if diagonal else seen_by_all,
                scale_log2=scale_log2,
                KV_HEADS=KV_HEADS,
                HEAD_DIM=HEAD_DIM,
                PAGE_SIZE=PAGE_SIZE,
                BLOCK_DIM=BLOCK_DIM,
                BLOCK_KEYS=BLOCK_KEYS,
                MASKED=diagonal,
            )

    head = _head_of(row, first_token, kv_head, GROUP, KV_HEADS)
    inside = (row < tokens * GROUP)[:, None] & (dim < HEAD_DIM)
    if split_count > 1:
        out = partials
        head = (head - tl.load(query_starts + first_span) * KV_HEADS * GROUP) * splits + split
        tl.store(lse + head, running_max + tl.log2(exp_sum), mask=row < tokens * GROUP)
    tl.store(out + head[:, None] * HEAD_DIM + dim, acc * (1 / exp_sum)[:, None], mask=inside)


@triton.jit(do_not_specialize=["room"])
def _merge_prefixes(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    spans: tl.tensor,
    room: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program takes a block of one span's heads. It is an online softmax whose scores are the splits' LSEs."""
    block = tl.program_id(0)
    first_span = tl.load(spans)
    end_span = tl.load(spans + 1)
    splits = _most_splits(query_starts, first_span, end_span, room)
    if (splits == 1) | (block >= _first_block(query_starts, end_span, first_span, HEADS, BLOCK_ROWS)):
        return
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, HEADS, BLOCK_ROWS)
    split_count = _split_count(tl.load(lengths + span) - tokens, splits)
    if (first_row < 0) | (first_row >= tokens * HEADS) | (split_count == 1):
        return
    head = first_token * HEADS + tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), tokens * HEADS - 1)[:, None]
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    acc = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    exp_sum = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    running_max = tl.full((BLOCK_ROWS, 1), -float("inf"), tl.float32)
    first_head = tl.load(query_starts + first_span) * HEADS
    for split in tl.range(split_count, num_stages=4):
        place = (head - first_head) * splits + split
        split_lse = tl.load(lse + place)
        partial = tl.load(partials + place * HEAD_DIM + dim, mask=dim < HEAD_DIM, other=0.0)
        new_max = tl.maximum(running_max, split_lse)
        weight = tl.exp2(split_lse - new_max)
        rescale = tl.exp2(running_max - new_max)
        acc = acc * rescale + partial.to(tl.float32) * weight
        exp_sum = exp_sum * rescale + weight
        running_max = new_max
    tl.store(out + head * HEAD_DIM + dim, acc / exp_sum, mask=dim < HEAD_DIM)
