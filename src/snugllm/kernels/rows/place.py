"""The host sends a decode before it knows the token or its position. The device fills those in."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.spec.speculation import MOST_DRAFTS
from snugllm.spec.step import PAGE_SIZE

WIDEST_ROW = tl.constexpr(1 + MOST_DRAFTS)
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)

NO_DRAFT = -1
"""This stands in a row of drafts where the drafter has none. No draft follows it."""


class RowPlaces(NamedTuple):
    """These are the step's inputs of the same names."""

    tokens: Tensor
    positions: Tensor
    locations: Tensor
    visible: Tensor
    in_use: Tensor
    first_pages: Tensor
    token_spans: Tensor
    lengths: Tensor
    decode_lengths: Tensor


@dataclass
class PlaceRows(Operation[RowPlaces]):
    """Write the inputs of each pending span's row: its slot's last sample, and then its drafts. All are int32.

    A token is *absent* if it has no draft, or is at the row's limit or past it. It stands at the position of the last
    token that is in use, so its results are finite, and it has no location. Nor has a position that the slot holds.
    """

    slots: Tensor  # [rows]
    draft_limits: Tensor  # [rows] negative for a row that is left as it is
    slot_lengths: Tensor  # [slots] the positions that each slot holds
    last_sampled: Tensor  # [slots]
    drafts: Tensor  # [rows or more, WIDEST_ROW]
    page_starts: Tensor  # [rows] into `pages`
    pages: Tensor
    width: int
    into: RowPlaces
    shift: int = 0  # A drafter's rows start this much later.
    is_causal: bool = True  # Else each token sees its whole row.

    def output(self) -> RowPlaces:
        return self.into

    def reference(self, out: RowPlaces) -> None:
        rows = (self.draft_limits >= 0).nonzero()
        slots = self.slots[rows]
        held = self.slot_lengths[slots]
        column = torch.arange(self.width, dtype=torch.int32, device=rows.device)
        tokens = torch.cat([self.last_sampled[slots], self.drafts[rows[:, 0], : self.width - 1]], dim=1)
        limit = torch.maximum(self.draft_limits[rows], held + 1)
        start = held + self.shift
        in_use = (tokens != NO_DRAFT) & (start + column < limit)
        end = torch.minimum(start + in_use.sum(1, keepdim=True, dtype=torch.int32), limit)
        positions = torch.minimum(start + column, end - 1)
        first_page = self.page_starts[rows]
        locations = self.pages[first_page + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

        places = rows * self.width + column
        out.tokens[places] = tokens.clamp(min=0)
        out.positions[places] = positions
        out.locations[places] = torch.where(in_use & (positions >= held), locations, -1)
        out.visible[places] = positions + 1 if self.is_causal else end
        out.in_use[places] = in_use.int()
        out.first_pages[places] = first_page
        out.token_spans[places] = rows.int()
        out.lengths[rows] = start + self.width
        out.decode_lengths[rows] = end

    def reference_scratch(self) -> int:
        return 256 * len(self.slots) * self.width

    def triton(self, out: RowPlaces, launcher: Launcher) -> None:
        launcher(
            Launch(
                _place_rows,
                grid=lambda _: (len(self.slots),),
                args={
                    **out._asdict(),
                    "slots": self.slots,
                    "draft_limits": self.draft_limits,
                    "slot_lengths": self.slot_lengths,
                    "last_sampled": self.last_sampled,
                    "drafts": self.drafts,
                    "page_starts": self.page_starts,
                    "pages": self.pages,
                    "width": self.width,
                    "shift": self.shift,
                    "is_causal": int(self.is_causal),
                },
                constants={},
                tiles=[{"num_warps": 1}],
            )
        )


@triton.jit(do_not_specialize=["width", "shift", "is_causal"])
def _place_rows(
    tokens: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    visible: tl.tensor,
    in_use: tl.tensor,
    first_pages: tl.tensor,
    token_spans: tl.tensor,
    lengths: tl.tensor,
    decode_lengths: tl.tensor,
    slots: tl.tensor,
    draft_limits: tl.tensor,
    slot_lengths: tl.tensor,
    last_sampled: tl.tensor,
    drafts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    width: int,
    shift: int,
    is_causal: int,
) -> None:
    """A program takes one row."""
    row = tl.program_id(0)
    limit = tl.load(draft_limits + row)
    if limit < 0:
        return
    slot = tl.load(slots + row)
    held = tl.load(slot_lengths + slot)
    column = tl.arange(0, WIDEST_ROW)
    inside = column < width
    draft = tl.load(drafts + row * WIDEST_ROW + column - 1, inside & (column > 0), -1)
    token = tl.where(column == 0, tl.load(last_sampled + slot), draft)
    limit = tl.maximum(limit, held + 1)
    start = held + shift
    is_used = (token >= 0) & (start + column < limit)
    end = tl.minimum(start + tl.sum(is_used.to(tl.int32)), limit)
    position = tl.minimum(start + column, end - 1)
    first_page = tl.load(page_starts + row)
    location = tl.load(pages + first_page + position // _PAGE_SIZE) * _PAGE_SIZE + position % _PAGE_SIZE

    place = row * width + column
    tl.store(tokens + place, tl.maximum(token, 0), inside)
    tl.store(positions + place, position, inside)
    tl.store(locations + place, tl.where(is_used & (position >= held), location, -1), inside)
    tl.store(visible + place, tl.where(is_causal > 0, position + 1, end), inside)
    tl.store(in_use + place, is_used.to(tl.int32), inside)
    tl.store(first_pages + place, first_page, inside)
    tl.store(token_spans + place, row, inside)
    tl.store(lengths + row, start + width)
    tl.store(decode_lengths + row, end)
