"""Some blocks look a fixed distance back, at rows that they made of earlier tokens. Each slot keeps those in a ring.

A ring is longer than that distance by a row of drafts. So a rejected draft overwrites nothing that is still needed, and
the true token overwrites it in turn. A step without prompts therefore writes its rows first, and reads only the rings.
A prompt may be longer than a ring, so a step with prompts reads its own rows in place, and writes them afterwards.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import as_bytes
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div

_SPANS_AT_ONCE = 4


class TokenPlaces(NamedTuple):
    """These say where each of a step's tokens is in its request. The tensors are the step's inputs."""

    visible: Tensor  # [tokens] one more than the position; 0 for padding
    token_spans: Tensor
    slots: Tensor
    query_starts: Tensor
    has_prompts: bool

    @property
    def args(self) -> dict[str, Any]:
        """Return the fields by name, for a kernel that passes them on to `find_place`."""
        return self._asdict() | {"has_prompts": int(self.has_prompts)}


class RecentRows(NamedTuple):
    """These are the rows of a step's tokens, and of those that came shortly before them."""

    rings: Tensor  # [slots, ring, width]
    step_rows: Tensor  # [tokens, width]
    places: TokenPlaces
    every: int = 1  # Only the last token in each group of so many has a row.

    def before(self, tokens: Tensor, ages: Tensor) -> Tensor:
        """Return the rows that are so many positions before these tokens. The two tensors broadcast.

        In place of a position before a request's first, the result has that first one.
        """
        places = self.places
        spans = places.token_spans[tokens]
        positions = (places.visible[tokens] - 1).clamp(min=0)
        ages = ages.minimum(positions)
        rings, step_rows = as_bytes(self.rings), as_bytes(self.step_rows)
        rows = rings[places.slots[spans], (positions - ages) // self.every % rings.shape[1]]
        if places.has_prompts:
            is_in_step = tokens - ages >= places.query_starts[spans]
            rows = torch.where(is_in_step[..., None], step_rows[(tokens - ages).clamp(min=0)], rows)
        return rows.view(self.rings.dtype)

    def scratch(self, count: int) -> int:
        """Return the bytes that `before` holds at once for this many rows, its result included."""
        return count * (3 * self.step_rows[0].nbytes + 96)


@triton.jit
def find_place(
    token: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
) -> tl.tuple:
    """Return a token, its position, its slot, and the greatest age of a row that is read from the step."""
    span = tl.load(token_spans + token)
    position = tl.maximum(tl.load(visible + token) - 1, 0)
    oldest = tl.where(has_prompts > 0, token - tl.load(query_starts + span), -1)
    return token, position, tl.load(slots + span), oldest


@triton.jit
def find_rows(
    rings: tl.tensor,
    step_rows: tl.tensor,
    place: tl.tuple,
    age: tl.tensor,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVERY: tl.constexpr = 1,
) -> tl.tensor:
    """Point to the rows that `RecentRows.before` returns."""
    token, position, slot, oldest = place
    age = tl.minimum(age, position)
    in_ring = rings + (slot.to(tl.int64) * RING + (position - age) // EVERY % RING) * WIDTH
    return tl.where(age <= oldest, step_rows + (token - age).to(tl.int64) * WIDTH, in_ring)


@dataclass
class KeepRecent(Operation[Tensor]):
    """Write the last rows of each span to its slot's ring."""

    rows: RecentRows
    locations: Tensor  # [tokens] -1 for a token that is to store nothing
    lengths: Tensor  # [spans]

    @property
    def into(self) -> Tensor:
        return self.rows.rings

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        rings, step_rows, places, every = self.rows
        ring = rings.shape[1]
        visible = places.visible
        stays = (self.locations >= 0) & (visible % every == 0)
        stays &= visible > self.lengths[places.token_spans] - ring * every
        slots = places.slots[places.token_spans[stays]]
        as_bytes(rings)[slots, (visible[stays] - 1) // every % ring] = as_bytes(step_rows)[stays]

    def reference_scratch(self) -> int:
        return self.rows.scratch(len(self.locations))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        rings, step_rows, places, every = self.rows
        _, ring, width = rings.shape
        launcher(
            Launch(
                _keep_recent,
                grid=lambda tile: (len(step_rows), ceil_div(width, tile["BLOCK"])),
                args={
                    "rings": as_bytes(rings),
                    "step_rows": as_bytes(step_rows),
                    "visible": places.visible,
                    "token_spans": places.token_spans,
                    "slots": places.slots,
                    "locations": self.locations,
                    "lengths": self.lengths,
                },
                constants={"RING": ring, "WIDTH": width, "EVERY": every},
                tiles=[{"BLOCK": power_of_two(width, most=4096), "num_warps": 4}],
            )
        )


@triton.jit
def _keep_recent(
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    locations: tl.tensor,
    lengths: tl.tensor,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVERY: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    span = tl.load(token_spans + token)
    end = tl.load(visible + token)
    stays = (tl.load(locations + token) >= 0) & (end % EVERY == 0) & (end > tl.load(lengths + span) - RING * EVERY)
    entry = tl.load(slots + span).to(tl.int64) * RING + (end - 1) // EVERY % RING
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = stays & (column < WIDTH)
    take_turn(launch_pdl)
    tl.store(rings + entry * WIDTH + column, tl.load(step_rows + token * WIDTH + column, inside), inside)


@dataclass
class SnapshotRecent(Operation[Tensor]):
    """Give a prefill's snapshot what its ring would hold at a position inside the span. The ring is still as before."""

    rows: RecentRows
    spans: Tensor  # int32: the first prefill, and the end of them
    snapshot_rows: Tensor  # [spans] or -1 for none
    snapshot_lengths: Tensor  # [spans] the tokens that precede the snapshot
    into: Tensor  # [snapshots, ring, width]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        every = self.rows.every
        ring = out.shape[1]
        for span in range(*self.spans[:2].tolist()):
            row = int(self.snapshot_rows[span])
            if row < 0:
                continue
            count = int(self.snapshot_lengths[span]) // every
            groups = torch.arange(max(0, count - ring), count, device=out.device)
            last_token = self.rows.places.query_starts[span + 1 : span + 2] - 1
            rows = self.rows.before(last_token, ages=self.rows.places.visible[last_token] - (groups + 1) * every)
            as_bytes(out)[row, groups % ring] = as_bytes(rows)

    def reference_scratch(self) -> int:
        return self.rows.scratch(self.into.shape[1])

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        _, ring, width = out.shape
        launcher(
            Launch(
                _snapshot_recent,
                grid=lambda tile: (ring, ceil_div(width, tile["BLOCK"]), _SPANS_AT_ONCE),
                args={
                    "snapshots": as_bytes(out),
                    "rings": as_bytes(self.rows.rings),
                    "step_rows": as_bytes(self.rows.step_rows),
                    **self.rows.places.args,
                    "spans": self.spans,
                    "snapshot_rows": self.snapshot_rows,
                    "snapshot_lengths": self.snapshot_lengths,
                },
                constants={"RING": ring, "WIDTH": width, "EVERY": self.rows.every},
                tiles=[{"BLOCK": power_of_two(width, most=4096), "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["has_prompts"])
def _snapshot_recent(
    snapshots: tl.tensor,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    spans: tl.tensor,
    snapshot_rows: tl.tensor,
    snapshot_lengths: tl.tensor,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    EVERY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some columns of one of the last rows before the snapshot, for every few prefills."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for span in range(tl.load(spans) + tl.program_id(2), tl.load(spans + 1), tl.num_programs(2)):
        row = tl.load(snapshot_rows + span).to(tl.int64)
        group = tl.load(snapshot_lengths + span) // EVERY - 1 - tl.program_id(0)
        if (row >= 0) & (group >= 0):
            last_token = tl.load(query_starts + span + 1) - 1
            place = find_place(last_token, visible, token_spans, slots, query_starts, has_prompts)
            source = find_rows(rings, step_rows, place, place[1] + 1 - (group + 1) * EVERY, RING, WIDTH, EVERY)
            target = snapshots + (row * RING + group % RING) * WIDTH
            tl.store(target + column, tl.load(source + column, column < WIDTH), column < WIDTH)
