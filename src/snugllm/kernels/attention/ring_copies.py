"""A step with prompts keeps its new keys and values in a cache of its own. These copy them to rings and snapshots."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.attention.rings import key_row
from snugllm.kernels.fp8 import as_bytes
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE

_SPANS_AT_ONCE = 4


def _copy_entries(target: Tensor, to: Tensor, source: Tensor, locations: Tensor) -> None:
    """Copy the keys and values at some locations of one cache to some of another."""
    target[to // PAGE_SIZE, :, to % PAGE_SIZE] = source[locations // PAGE_SIZE, :, locations % PAGE_SIZE]


@dataclass
class CopyToRings(Operation[Tensor]):
    """Copy a step's keys and values to the rings, once its prefills have read what those held."""

    step_cache: Tensor  # like the rings; a token's location in it is its index in the step
    locations: Tensor  # [tokens] in the rings, or -1
    into: Tensor  # [pages, 2, page_size, kv_heads, head_dim]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        tokens = (self.locations >= 0).nonzero()[:, 0]
        _copy_entries(out, self.locations[tokens], self.step_cache, tokens)

    def reference_scratch(self) -> int:
        return self.step_cache.nbytes + 64 * len(self.locations)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        width = out.shape[3:].numel()
        launcher(
            Launch(
                _copy_to_rings,
                grid=lambda tile: (len(self.locations), ceil_div(width, tile["BLOCK"])),
                args={"rings": as_bytes(out), "step_cache": as_bytes(self.step_cache), "locations": self.locations},
                constants={"WIDTH": width, "PAGE_SIZE": PAGE_SIZE},
                tiles=[{"BLOCK": power_of_two(width, most=1024), "num_warps": 4}],
            )
        )


@triton.jit
def _copy_to_rings(
    rings: tl.tensor,
    step_cache: tl.tensor,
    locations: tl.tensor,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    location = tl.load(locations + token)
    if location < 0:
        return
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    key_and_value = tl.arange(0, 2)[:, None] * (PAGE_SIZE * WIDTH) + column
    entry = tl.load(step_cache + key_row(token, PAGE_SIZE) * WIDTH + key_and_value, mask=column < WIDTH)
    tl.store(rings + key_row(location, PAGE_SIZE) * WIDTH + key_and_value, entry, mask=column < WIDTH)


@dataclass
class SnapshotRings(Operation[Tensor]):
    """Give a prefill's snapshot what its ring would hold at a position inside the span. The ring is still as before."""

    rings: Tensor  # [pages, 2, page_size, kv_heads, head_dim]
    step_cache: Tensor
    table: PageTable  # of the rings, with the spans' whole lengths
    spans: Tensor  # int32: the first prefill, and the end of them
    snapshot_rows: Tensor  # [spans] or -1 for none
    snapshot_lengths: Tensor  # [spans] the tokens that precede the snapshot
    window: int
    into: Tensor  # the snapshots, which lie end to end like the rings

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        table = self.table
        for span in range(*self.spans[:2].tolist()):
            row = int(self.snapshot_rows[span])
            if row < 0:
                continue
            first_token, end_token = table.query_starts[span : span + 2].tolist()
            prefix = int(table.lengths[span]) - (end_token - first_token)
            length = int(self.snapshot_lengths[span])
            positions = torch.arange(max(0, length - self.window), length, device=out.device)
            old = positions[positions < prefix] % self.window
            new = positions[positions >= prefix]
            ring = int(table.page_starts[span]) * PAGE_SIZE
            snapshot = row * ceil_div(self.window, PAGE_SIZE) * PAGE_SIZE
            _copy_entries(out, snapshot + old, self.rings, ring + old)
            _copy_entries(out, snapshot + new % self.window, self.step_cache, first_token + new - prefix)

    def reference_scratch(self) -> int:
        return self.window * (self.rings[0].nbytes // PAGE_SIZE + 128)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        width = out.shape[3:].numel()
        launcher(
            Launch(
                _snapshot_rings,
                grid=lambda tile: (ceil_div(self.window, PAGE_SIZE), ceil_div(width, tile["BLOCK"]), _SPANS_AT_ONCE),
                args={
                    "snapshots": as_bytes(out),
                    "rings": as_bytes(self.rings),
                    "step_cache": as_bytes(self.step_cache),
                    "query_starts": self.table.query_starts,
                    "lengths": self.table.lengths,
                    "page_starts": self.table.page_starts,
                    "spans": self.spans,
                    "snapshot_rows": self.snapshot_rows,
                    "snapshot_lengths": self.snapshot_lengths,
                },
                constants={"WIDTH": width, "WINDOW": self.window, "PAGE_SIZE": PAGE_SIZE},
                tiles=[{"BLOCK": power_of_two(width, most=256), "num_warps": 4}],
            )
        )


@triton.jit
def _snapshot_rings(
    snapshots: tl.tensor,
    rings: tl.tensor,
    step_cache: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    spans: tl.tensor,
    snapshot_rows: tl.tensor,
    snapshot_lengths: tl.tensor,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some columns of one page of a ring, for every few prefills."""
    RING_SIZE: tl.constexpr = (WINDOW + PAGE_SIZE - 1) // PAGE_SIZE * PAGE_SIZE
    entry = tl.program_id(0) * PAGE_SIZE + tl.arange(0, PAGE_SIZE)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    for span in range(tl.load(spans) + tl.program_id(2), tl.load(spans + 1), tl.num_programs(2)):
        row = tl.load(snapshot_rows + span)
        if row >= 0:
            first_token = tl.load(query_starts + span)
            prefix = tl.load(lengths + span) - (tl.load(query_starts + span + 1) - first_token)
            last = tl.load(snapshot_lengths + span) - 1
            position = last - (last + WINDOW - entry) % WINDOW  # the latest that has this entry
            inside = (entry < WINDOW) & (position >= 0) & (column < WIDTH)
            is_new = position >= prefix
            old = rings + key_row(tl.load(page_starts + span) * PAGE_SIZE + entry, PAGE_SIZE) * WIDTH + column
            new = step_cache + key_row(first_token + position - prefix, PAGE_SIZE) * WIDTH + column
            target = snapshots + key_row(row * RING_SIZE + entry, PAGE_SIZE) * WIDTH + column
            for side in tl.static_range(2):
                offset = side * PAGE_SIZE * WIDTH
                from_ring = tl.load(old + offset, mask=inside & ~is_new)
                from_step = tl.load(new + offset, mask=inside & is_new)
                tl.store(target + offset, tl.where(is_new, from_step, from_ring), mask=inside)
