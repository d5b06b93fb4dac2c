"""Attention for spans of one token."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.attention.paged import PagedAttention, attend_keys
from snugllm.kernels.attention.softmax import LOG2_E
from snugllm.kernels.attention.splits import MOST_TOKENS, Splits, find_split, store_split
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import (
    FEW_TOKENS,
    PIPELINES,
    Launch,
    Launcher,
    doublings,
    power_of_two,
    shrinking,
    size_class,
)


class DecodeAttention(PagedAttention):
    """Its spans are the step's first, so span i is token i."""

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    @property
    def suits_native(self) -> bool:
        return self.queries.shape[2] <= native.WIDEST_HEAD

    def native(self, out: Tensor) -> None:
        table = self.table
        inputs = (self.queries, table.lengths, table.page_starts, table.pages, self.cache, *self.cache.shape[2:])
        native.call("decode_attention", out, *inputs, len(self.spans), out.shape[1], float(self.scale))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        for first in range(0, len(self.spans), MOST_TOKENS):
            self._launch(out, slice(first, min(first + MOST_TOKENS, len(self.spans))), launcher)

    def _launch(self, out: Tensor, spans: slice, launcher: Launcher) -> None:
        shape, table = self.constants, self.table
        splits = Splits.of(out[spans], table.lengths[spans], shape["KV_HEADS"], launcher.gpu)
        inputs = (self.queries[spans], readable(self.cache, launcher.gpu), table.page_starts[spans], table.pages)
        heads = power_of_two(shape["GROUP"], least=16, most=64)
        if out.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill
            keys, warps, stages = 16, 4, 3
        elif splits.tokens <= FEW_TOKENS and heads == 16:  # Fetching page numbers takes half of the stages.
            keys, warps, stages = 64, 8, 5
        else:
            keys, warps, stages = 128 if heads == 16 else 64, 4, 5
        best = {"BLOCK_HEADS": heads, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": stages}
        launcher(
            Launch(
                _decode_attention,
                grid=lambda tile: (
                    shape["KV_HEADS"] * triton.cdiv(shape["GROUP"], tile["BLOCK_HEADS"]),
                    len(splits.partials),
                ),
                args=(*splits, *inputs, self.scale * LOG2_E),
                constants=shape,
                tiles=shrinking(best, BLOCK_KEYS=16, BLOCK_HEADS=16),
                size_class=size_class(splits.tokens),
                choices={"BLOCK_KEYS": doublings(16, 128), **PIPELINES},
            )
        )
        splits.merge(launcher)


@triton.jit(do_not_specialize=["tokens", "wanted"])
def _decode_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    wanted: int,
    queries: tl.tensor,
    cache: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale_log2: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one split of one span, for query heads that share a KV head."""
    split = tl.program_id(1)
    span, first, count, start, end = find_split(split, lengths, tokens, wanted)
    if span >= tokens:
        return
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    head = kv_head * GROUP + member
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (span * KV_HEADS * GROUP + head)[:, None] * HEAD_DIM + dim, inside, 0.0)

    total, mass, peak = attend_keys(
        tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32),
        tl.zeros((BLOCK_HEADS,), tl.float32),
        tl.full((BLOCK_HEADS,), -float("inf"), tl.float32),
        query,
        tl.full((BLOCK_HEADS,), end - 1, tl.int32),
        cache + kv_head * HEAD_DIM,
        pages + tl.load(page_starts + span),
        start,
        end,
        scale_log2,
        KV_HEADS,
        HEAD_DIM,
        PAGE_SIZE,
        BLOCK_DIM,
        BLOCK_KEYS,
        MASKED=True,
    )
    buffers, place = (out, partials, lse, places), (split, span, first, count)
    store_split(*buffers, *place, head, member < GROUP, total, mass, peak, KV_HEADS * GROUP, HEAD_DIM)
