"""Attention for spans of one token."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking
from snugllm.kernels.operation import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.paged_attention import PagedAttention, attend_keys
from snugllm.kernels.softmax import LOG2_E, Splits, split_length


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
        spans, shape, table = len(self.spans), self.constants, self.table
        splits = Splits.of(out[:spans], shape["KV_HEADS"], launcher)
        inputs = (self.queries, readable(self.cache, launcher.gpu), table.lengths, table.page_starts, table.pages)
        best = {
            "BLOCK_HEADS": power_of_two(shape["GROUP"], least=16, most=64),
            "BLOCK_KEYS": 64 if out.itemsize == 2 else 16,
            "num_warps": 4,
            "num_stages": 3,
        }
        launcher(
            Launch(
                _decode_attention,
                grid=lambda tile: (
                    spans,
                    shape["KV_HEADS"] * triton.cdiv(shape["GROUP"], tile["BLOCK_HEADS"]),
                    splits.count,
                ),
                args=(splits.partials, splits.log_masses, *inputs, self.scale * LOG2_E),
                constants=shape,
                tiles=shrinking(best, BLOCK_KEYS=16, BLOCK_HEADS=16),
            )
        )
        splits.merge(out[:spans], table.lengths, launcher)


@triton.jit
def _decode_attention(
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    lengths: tl.tensor,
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
    span, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + span)
    start = split * split_length(length, splits)
    end = tl.minimum(start + split_length(length, splits), length)
    if start >= end:
        return

    kv_head = tl.program_id(1) % KV_HEADS
    member = tl.program_id(1) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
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
    row = (span * splits + split) * KV_HEADS * GROUP + head
    tl.store(partials + row[:, None] * HEAD_DIM + dim, total / mass[:, None], inside)
    tl.store(log_masses + row, peak + tl.log2(mass), member < GROUP)
