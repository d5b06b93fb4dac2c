"""A sliding window's keys and values are a ring for each slot, in which position p has the entry p % window."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.softmax import fold
from snugllm.kernels.fp8 import widen
from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE


class RingPlaces(NamedTuple):
    """These int32 tensors say where a step reads and writes the rings, which lie end to end in whole pages."""

    locations: Tensor  # [tokens] -1 for padding, and for a token that leaves the window within its own span
    lengths: Tensor  # [spans] the entries that a decode reads, its own included; 0 for any other span
    page_starts: Tensor  # [spans] the first page of the ring


@dataclass
class FindRings(Operation[RingPlaces]):
    """Find the places of a step's tokens and spans, in rings for this window."""

    visible: Tensor  # [tokens] one more than the position; 0 for padding
    token_spans: Tensor  # [tokens]
    lengths: Tensor  # [spans]
    decode_lengths: Tensor  # [spans] 0 for a span that is no decode
    slots: Tensor  # [spans]
    window: int
    into: RingPlaces  # They may be longer.

    def output(self) -> RingPlaces:
        return self.into

    def reference(self, out: RingPlaces) -> None:
        page_starts = self.slots * ceil_div(self.window, PAGE_SIZE)
        out.page_starts[: len(page_starts)] = page_starts
        out.lengths[: len(page_starts)] = self.decode_lengths.clamp(max=self.window)
        positions = self.visible - 1
        stays = (positions >= 0) & (positions >= self.lengths[self.token_spans] - self.window)
        locations = page_starts[self.token_spans] * PAGE_SIZE + positions % self.window
        out.locations[: len(locations)] = torch.where(stays, locations, -1)

    def reference_scratch(self) -> int:
        return 48 * len(self.visible) + 64

    def triton(self, out: RingPlaces, launcher: Launcher) -> None:
        tokens = len(self.visible)
        launcher(
            Launch(
                _find_rings,
                grid=lambda tile: (ceil_div(tokens, tile["BLOCK"]),),
                args={
                    "locations": out.locations,
                    "ring_lengths": out.lengths,
                    "page_starts": out.page_starts,
                    "visible": self.visible,
                    "token_spans": self.token_spans,
                    "lengths": self.lengths,
                    "decode_lengths": self.decode_lengths,
                    "slots": self.slots,
                    "tokens": tokens,
                    "spans": len(self.slots),
                },
                constants={"WINDOW": self.window, "PAGE_SIZE": PAGE_SIZE},
                tiles=[{"BLOCK": 256, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["tokens", "spans"])
def _find_rings(
    locations: tl.tensor,
    ring_lengths: tl.tensor,
    page_starts: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    lengths: tl.tensor,
    decode_lengths: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    spans: int,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a block of tokens, and the spans with the same indices, of which there are no more."""
    RING_PAGES: tl.constexpr = (WINDOW + PAGE_SIZE - 1) // PAGE_SIZE
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)

    is_span = index < spans
    tl.store(page_starts + index, tl.load(slots + index, mask=is_span, other=0) * RING_PAGES, mask=is_span)
    decode_length = tl.load(decode_lengths + index, mask=is_span, other=0)
    tl.store(ring_lengths + index, tl.minimum(decode_length, WINDOW), mask=is_span)

    is_token = index < tokens
    span = tl.load(token_spans + index, mask=is_token, other=0)
    position = tl.load(visible + index, mask=is_token, other=0) - 1
    stays = (position >= 0) & (position >= tl.load(lengths + span) - WINDOW)
    location = tl.load(slots + span) * (RING_PAGES * PAGE_SIZE) + position % WINDOW
    tl.store(locations + index, tl.where(stays, location, -1), mask=is_token)


@triton.jit
def key_row(location: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the row of a location's keys in a cache. Its values are PAGE_SIZE rows further."""
    return (location // PAGE_SIZE).to(tl.int64) * (2 * PAGE_SIZE) + location % PAGE_SIZE


@triton.jit
def attend_window_keys(
    acc: tl.tensor,
    exp_sum: tl.tensor,
    running_max: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    head_cache: tl.tensor,
    origin: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale_log2: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    WRAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in one KV head's keys from the position `start` to `end`, for the queries whose windows hold them.

    Position p has the location `origin + p`, or `origin + p % WINDOW` in a cache that WRAPS. A query may see none of
    a block of keys, so its running maximum must be finite from the start.
    """
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * HEAD_DIM
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    for first in range(start, end, BLOCK_KEYS):
        position = first + tl.arange(0, BLOCK_KEYS)
        location = origin + (position % WINDOW if WRAPS else position)
        entry = head_cache + key_row(location, PAGE_SIZE)[:, None] * TOKEN_STRIDE + dim
        inside = (position < end)[:, None] & (dim < HEAD_DIM)
        keys = widen(tl.load(entry, mask=inside, other=0.0), queries.dtype)
        values = widen(tl.load(entry + PAGE_SIZE * TOKEN_STRIDE, mask=inside, other=0.0), queries.dtype)

        age = positions[:, None] - position[None, :]
        is_visible = (age >= 0) & (age < WINDOW) & (position < end)[None, :]
        products = tl.where(is_visible, tl.dot(queries, tl.trans(keys), input_precision="ieee"), -float("inf"))
        acc, exp_sum, running_max = fold(acc, exp_sum, running_max, products, scale_log2, values)
    return acc, exp_sum, running_max
