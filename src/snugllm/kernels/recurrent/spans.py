"""A recurrence takes each span's tokens in order. Kernels cut a prefill into *pieces*, and those into *chunks*.

A launch cannot know how many chunks there are. So it has a program for each *window*, which is a chunk's length of the
step's tokens. That program takes the chunks whose first token is in it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class SpanPiece(NamedTuple):
    """These of the step's tokens go on from this position of the request in this slot. A snapshot may follow them."""

    tokens: slice
    position: int
    slot: int
    snapshot: int | None = None


class SpanTable(NamedTuple):
    """These int32 tables describe a step's spans. Decodes come first, then prefills, and then padding."""

    query_starts: Tensor  # [rows + 1]
    lengths: Tensor  # [rows] of the requests, with the spans' own tokens
    slots: Tensor  # [rows]
    snapshot_rows: Tensor  # [rows] the snapshot that a span fills, or -1
    snapshot_lengths: Tensor  # [rows] the request's length in it, which lies strictly inside the span
    token_spans: Tensor  # [tokens]
    prefill_spans: Tensor  # the index of the first prefill, and the number of spans

    def pieces(self, up_to: Tensor | None = None) -> Iterator[SpanPiece]:
        """Yield the spans in order, each `up_to` a length if given. One that fills a snapshot comes in two pieces."""
        starts = self.query_starts.tolist()
        for span in range(int(self.prefill_spans[1])):
            first, end = starts[span : span + 2]
            position = int(self.lengths[span]) - (end - first)
            if up_to is not None:
                end = first + int(up_to[span]) - position
            slot = int(self.slots[span])
            snapshot = int(self.snapshot_rows[span])
            if snapshot >= 0:
                count = int(self.snapshot_lengths[span]) - position
                yield SpanPiece(slice(first, first + count), position, slot, snapshot)
                first += count
                position += count
            yield SpanPiece(slice(first, end), position, slot)

    def named(self, *names: str) -> dict[str, Tensor]:
        """Return some of the tables, as a launch's arguments."""
        return {name: getattr(self, name) for name in names}


@triton.jit
def piece_bounds(
    query_starts: tl.tensor, lengths: tl.tensor, snapshot_rows: tl.tensor, snapshot_lengths: tl.tensor, piece: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a piece's first token and its end. Span s has the pieces 2s and 2s + 1, which meet at its snapshot.

    Without a snapshot, the first of them is empty.
    """
    span = piece // 2
    start = tl.load(query_starts + span)
    end = tl.load(query_starts + span + 1)
    at_snapshot = end - tl.load(lengths + span) + tl.load(snapshot_lengths + span)
    middle = tl.where(tl.load(snapshot_rows + span) >= 0, at_snapshot, start)
    return tl.where(piece % 2 == 0, start, middle), tl.where(piece % 2 == 0, middle, end)


@triton.jit
def prefills_in_window(
    query_starts: tl.tensor, token_spans: tl.tensor, prefill_spans: tl.tensor, window: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first prefill that has tokens in a window, and the span after the last."""
    start = window * CHUNK
    end = tl.minimum(start + CHUNK, tl.load(query_starts + tl.load(prefill_spans + 1)))
    first = tl.maximum(tl.load(token_spans + start), tl.load(prefill_spans))
    return first, tl.load(token_spans + end - 1, start < end, -1) + 1


@triton.jit
def chunk_in_window(
    start: tl.tensor, end: tl.tensor, window: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first token of a piece's chunk in a window, and whether it has one there."""
    first = window * CHUNK + start % CHUNK
    return first, (start <= first) & (first < end)
