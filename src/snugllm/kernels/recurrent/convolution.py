"""A short causal convolution, with SiLU, mixes each channel with its values at the last few positions.

A request's last inputs are kept in a ring of as many entries as there are taps, where position p has the entry
p % taps. So a decode writes the one entry that it does not read, and several programs can share a head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two, switches
from snugllm.kernels.recurrent.spans import SpanPiece, SpanTable, chunk_in_window, prefills_in_window
from snugllm.spec.sizes import ceil_div

_EPSILON = tl.constexpr(1e-6)  # under the root of a head's length


class Convolution(NamedTuple):
    """This is the convolution of the queries, the keys or the values. Its heads are grouped by key head."""

    x: Tensor  # [tokens, key heads, members, width], a view whose last two dimensions are contiguous
    taps: Tensor  # [taps, heads * width] float32, with the newest position's last
    rings: Tensor  # [slots, taps, heads, width]
    saved_rings: Tensor | None  # the same for snapshots

    def of_piece(self, piece: SpanPiece, keeps: bool) -> Tensor:
        """Return a piece's results in float32, as [tokens, heads, width]. If it `keeps`, its ring gets its inputs."""
        ring = self.rings[piece.slot] if keeps else self.rings[piece.slot].clone()
        taps = len(ring)
        new = self.x[piece.tokens].flatten(1, 2)
        inputs = new.new_zeros(taps - 1 + len(new), *ring.shape[1:], dtype=torch.float32)
        inputs[taps - 1 :] = new
        for back in range(1, min(taps - 1, piece.position) + 1):
            inputs[taps - 1 - back] = ring[(piece.position - back) % taps]
        for index in range(len(new))[-taps:]:
            ring[(piece.position + index) % taps] = new[index]
        if piece.snapshot is not None and self.saved_rings is not None:
            self.saved_rings[piece.snapshot] = ring
        weights = self.taps.view(ring.shape)
        total = torch.zeros_like(inputs[taps - 1 :])
        for tap in range(taps):
            total.addcmul_(inputs[tap : tap + len(new)], weights[tap])
        return torch.nn.functional.silu(total, inplace=True)

    def of_prefills(self, spans: SpanTable, launcher: Launcher, *, length: float | None = None) -> Tensor:
        """Return the results of all prefills, as [tokens, heads, width]. Each head gets this `length`, if given."""
        tokens, _, members, width = self.x.shape
        _, taps, heads, _ = self.rings.shape
        out = self.x.new_empty(tokens, heads, width)
        launcher(
            Launch(
                _convolve_prefills,
                grid=lambda tile: (ceil_div(tokens, tile["CHUNK"]) * heads,),
                args={"out": out, **self._asdict(), **spans._asdict(), "length": length or 0.0},
                constants={
                    "HEADS": heads,
                    "MEMBERS": members,
                    "WIDTH": width,
                    "TAPS": taps,
                    "STRIDES": self.x.stride()[:2],
                    "SCALES": length is not None,
                    "SAVES": self.saved_rings is not None,
                    # Triton compiles another binary for such a view, so it must not share the queries' launch.
                    **switches(UNALIGNED=self.x.data_ptr() % 16 != 0),
                },
                # With more threads than channels, Triton lays the taps out as the inputs are, and not the reverse.
                tiles=[{"CHUNK": 32, "BLOCK": power_of_two(width), "num_warps": 8, "num_stages": 1}],
                choices={"CHUNK": (16, 32, 64)},
            )
        )
        return out


def unit_length(heads: Tensor) -> Tensor:
    """Scale each head to a length of 1, in place."""
    return heads.mul_(torch.rsqrt(heads.square().sum(-1, keepdim=True) + _EPSILON.value))


@triton.jit
def to_unit_length(heads: tl.tensor) -> tl.tensor:
    """Return each head, along the last axis, with a length of 1."""
    return heads * tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) + _EPSILON)


@triton.jit
def head_offset(
    token: tl.tensor, head: tl.tensor, STRIDES: tl.constexpr, MEMBERS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return where a token's head starts, in a view that groups its heads by key head."""
    return token.to(tl.int64) * STRIDES[0] + head // MEMBERS * STRIDES[1] + head % MEMBERS * WIDTH


@triton.jit
def recall(
    taps: tl.tensor,
    rings: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Begin a decode's convolution of one head, with all that does not depend on its token.

    This returns the sum over the earlier positions, the newest position's tap, and that position's entry of the ring.
    """
    CHANNELS: tl.constexpr = HEADS * WIDTH
    inside = tl.arange(0, BLOCK) < WIDTH
    channels = head * WIDTH + tl.arange(0, BLOCK)
    ring = rings + slot.to(tl.int64) * TAPS * CHANNELS + channels
    newest_tap = taps + (TAPS - 1) * CHANNELS + channels
    total = tl.zeros([BLOCK], tl.float32)
    for back in tl.static_range(1, TAPS):
        earlier = tl.load(ring + (position + TAPS - back) % TAPS * CHANNELS, inside & (position >= back), 0.0)
        total += earlier.to(tl.float32) * tl.load(newest_tap - back * CHANNELS, inside, 0.0)
    return total, tl.load(newest_tap, inside, 0.0), ring + position % TAPS * CHANNELS


@triton.jit
def convolve_token(x: tl.tensor, recalled: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """End the convolution that `recall` began, with the token's own inputs."""
    total, newest_tap, entry = recalled
    tl.store(entry, x, inside)
    total += x.to(tl.float32) * newest_tap
    return total * tl.sigmoid(total)


@triton.jit
def _inputs(
    source: tl.tuple,
    positions: tl.tensor,
    used: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Load a head's inputs at some positions: from the span, from the ring before that, and 0 before the first."""
    span_inputs, first_position, ring, columns = source
    in_span = span_inputs + (positions - first_position).to(tl.int64) * PITCH
    in_ring = ring + positions % TAPS * CHANNELS
    return tl.load(tl.where(positions >= first_position, in_span, in_ring) + columns, used & (positions >= 0), 0.0)


@triton.jit
def _fill_ring(
    ring: tl.tensor,
    source: tl.tuple,
    positions: tl.tensor,
    used: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Store a head's inputs at some positions in their entries of a ring."""
    _, _, _, columns = source
    inputs = _inputs(source, positions, used, PITCH, CHANNELS, TAPS)
    tl.store(ring + positions % TAPS * CHANNELS + columns, inputs, used & (positions >= 0))


@triton.jit
def _convolve_prefills(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    rings: tl.tensor,
    saved_rings: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    snapshot_rows: tl.tensor,
    snapshot_lengths: tl.tensor,
    token_spans: tl.tensor,
    prefill_spans: tl.tensor,
    length: float,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDES: tl.constexpr,
    SCALES: tl.constexpr,
    SAVES: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    UNALIGNED: tl.constexpr = False,
) -> None:
    """Convolve one head of the chunks that start in a window. Only a span's first chunk touches its ring.

    Nothing is carried from one chunk to the next, so these chunks need not end at a snapshot.
    """
    CHANNELS: tl.constexpr = HEADS * WIDTH
    tl.static_assert(TAPS <= CHUNK)
    window = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    channels = head * WIDTH + columns
    first_span, end_span = prefills_in_window(query_starts, token_spans, prefill_spans, window, CHUNK)
    for span in range(first_span, end_span):
        start = tl.load(query_starts + span)
        end = tl.load(query_starts + span + 1)
        to_position = tl.load(lengths + span) - end
        ring = rings + tl.load(slots + span).to(tl.int64) * TAPS * CHANNELS + head * WIDTH
        # This tells `_inputs` where the head's inputs are.
        source = (x + head_offset(start, head, STRIDES, MEMBERS, WIDTH), start + to_position, ring, columns)
        first, _ = chunk_in_window(start, end, window, CHUNK)
        used = inside & (first + rows < end)
        total = tl.zeros([CHUNK, BLOCK], tl.float32)
        for back in tl.static_range(TAPS):
            inputs = _inputs(source, first + rows - back + to_position, used, STRIDES[0], CHANNELS, TAPS)
            total += inputs.to(tl.float32) * tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, inside, 0.0)
        total *= tl.sigmoid(total)
        if SCALES:
            total = to_unit_length(total) * length
        tl.store(out + (first + rows).to(tl.int64) * CHANNELS + channels, total, used)

        if first == start:
            if SAVES:
                snapshot = tl.load(snapshot_rows + span)
                saved = saved_rings + snapshot.to(tl.int64) * TAPS * CHANNELS + head * WIDTH
                lasts = tl.load(snapshot_lengths + span) - 1 - rows
                _fill_ring(saved, source, lasts, inside & (rows < TAPS) & (snapshot >= 0), STRIDES[0], CHANNELS, TAPS)
            tl.debug_barrier()  # Every thread has read the ring before any writes it.
            is_new = rows < tl.minimum(TAPS, end - start)
            _fill_ring(ring, source, end + to_position - 1 - rows, inside & is_new, STRIDES[0], CHANNELS, TAPS)


@triton.jit
def row_source(
    x: tl.tensor,
    rings: tl.tensor,
    slot: tl.tensor,
    first_token: tl.tensor,
    first_position: tl.tensor,
    head: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return where one head of a row with drafts has its inputs, as `_inputs` takes it."""
    ring = rings + (slot.to(tl.int64) * TAPS * HEADS + head) * WIDTH
    return x + head_offset(first_token, head, STRIDES, MEMBERS, WIDTH), first_position, ring, tl.arange(0, BLOCK)


@triton.jit
def convolve_position(
    source: tl.tuple,
    taps: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Return a head's result at one position of its row. The ring stays as it is."""
    CHANNELS: tl.constexpr = HEADS * WIDTH
    _, _, _, columns = source
    inside = columns < WIDTH
    total = tl.zeros(columns.shape, tl.float32)
    for back in tl.static_range(TAPS):
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + head * WIDTH + columns, inside, 0.0)
        total += _inputs(source, position - back, inside, PITCH, CHANNELS, TAPS).to(tl.float32) * tap
    return total * tl.sigmoid(total)


@triton.jit
def keep_row(
    source: tl.tuple, end: tl.tensor, PITCH: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> None:
    """Put a head's last inputs before the position `end` in its ring."""
    _, first_position, ring, columns = source
    for back in tl.static_range(1, TAPS + 1):
        is_new = (columns < WIDTH) & (end - back >= first_position)
        _fill_ring(ring, source, end - back, is_new, PITCH, HEADS * WIDTH, TAPS)
