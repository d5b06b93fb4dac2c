"""Attention for spans of one token. Each span's keys are split, so that few spans still fill the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking
from snugllm.kernels.paged_attention import PagedAttention, attend_keys

_MAX_SPLITS = 64
_PROGRAMS_PER_MULTIPROCESSOR = 2
_SPLIT_ALIGNMENT = tl.constexpr(64)


class DecodeAttention(PagedAttention):
    """Its spans are the step's first, so span i is token i."""

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        spans, (_, heads, head_dim), shape = len(self.spans), self.queries.shape, self.constants
        wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * launcher.multiprocessors, shape["KV_HEADS"])
        splits = min(_MAX_SPLITS, triton.cdiv(wanted, spans))
        # Room for at least spans * splits, in a form that grows with spans, so the largest step bounds it.
        partials = out.new_empty(spans + wanted, heads, head_dim, dtype=torch.float32)
        log_masses = out.new_empty(spans + wanted, heads, dtype=torch.float32)

        table = self.table
        inputs = (self.queries, self.cache, table.lengths, table.page_starts, table.pages)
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
                    splits,
                ),
                args=(partials, log_masses, *inputs, self.scale_log2),
                constants=shape,
                tiles=shrinking(best, "BLOCK_KEYS", "BLOCK_HEADS"),
            )
        )
        launcher(
            Launch(
                _merge_splits,
                grid=lambda _: (spans, heads),
                args=(out, partials, log_masses, table.lengths, splits),
                constants={"HEADS": heads, "HEAD_DIM": head_dim},
                tiles=[{"BLOCK_SPLITS": _MAX_SPLITS, "BLOCK_DIM": shape["BLOCK_DIM"], "num_warps": 4}],
            )
        )


@triton.jit
def _split_length(length: tl.tensor, splits: int) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, splits * _SPLIT_ALIGNMENT), 1) * _SPLIT_ALIGNMENT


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
    start = split * _split_length(length, splits)
    end = tl.minimum(start + _split_length(length, splits), length)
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


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    lengths: tl.tensor,
    splits: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Average one head's splits by their share of the softmax. Padding, which has none, gets zeros."""
    span, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + span)
    split = tl.arange(0, BLOCK_SPLITS)
    used = split < tl.cdiv(length, _split_length(length, splits))
    row = (span * splits + split) * HEADS + head
    dim = tl.arange(0, BLOCK_DIM)

    log_mass = tl.load(log_masses + row, used, -1e30)
    share = tl.exp2(log_mass - tl.max(log_mass))
    partial = tl.load(partials + row[:, None] * HEAD_DIM + dim[None, :], used[:, None] & (dim < HEAD_DIM), 0.0)
    merged = tl.sum(partial * share[:, None], axis=0) / tl.sum(share)
    tl.store(out + (span * HEADS + head) * HEAD_DIM + dim, merged, dim < HEAD_DIM)
