"""Prompt lookup keeps each slot's tokens, and drafts what followed the last few of them before."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.rows.place import NO_DRAFT, WIDEST_ROW
from snugllm.spec.sizes import ceil_div

_NO_DRAFT = tl.constexpr(NO_DRAFT)
_ABOVE_ANY_POSITION = tl.constexpr(2**32)


@dataclass
class RecordTokens(Operation[Tensor]):
    """Enter the step's tokens in their slots' histories. The step has been accepted. All tensors are int32."""

    tokens: Tensor
    visible: Tensor  # [tokens] one more than the position; 0 for a token that does not count
    token_spans: Tensor
    slots: Tensor  # [spans]
    into: Tensor  # [slots, most positions]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        counts = self.visible > 0
        out[self.slots[self.token_spans[counts]], self.visible[counts] - 1] = self.tokens[counts]

    def reference_scratch(self) -> int:
        return 64 * len(self.tokens)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _record_tokens,
                grid=lambda tile: (ceil_div(len(self.tokens), tile["BLOCK"]),),
                args={
                    "histories": out,
                    "tokens": self.tokens,
                    "visible": self.visible,
                    "token_spans": self.token_spans,
                    "slots": self.slots,
                    "count": len(self.tokens),
                    "most_positions": out.shape[1],
                },
                constants={},
                tiles=[{"BLOCK": 256, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["count", "most_positions"])
def _record_tokens(
    histories: tl.tensor,
    tokens: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    count: int,
    most_positions: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(visible + index, index < count, 0) - 1
    counts = position >= 0
    slot = tl.load(slots + tl.load(token_spans + index, counts, 0)).to(tl.int64)
    tl.store(histories + slot * most_positions + position, tl.load(tokens + index, counts), counts)


@dataclass
class LookUpDrafts(Operation[Tensor]):
    """Find the longest run of tokens that ends a slot's history and occurs earlier too, and draft what followed it.

    Among equals, the latest wins. Drafts that reach the history's end go on with themselves. All tensors are int32.
    """

    histories: Tensor  # [slots, most positions] They get each slot's last sample here.
    slots: Tensor  # [rows]
    draft_limits: Tensor  # [rows] negative for padding
    slot_lengths: Tensor  # [slots]
    last_sampled: Tensor  # [slots]
    shortest: int
    longest: int
    into: Tensor  # [rows, WIDEST_ROW]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        for row, slot in enumerate(self.slots[self.draft_limits >= 0].tolist()):
            history = self.histories[slot, : int(self.slot_lengths[slot]) + 1]
            history[-1] = self.last_sampled[slot]
            end = self._best_end(history)
            if end is None:
                out[row] = NO_DRAFT
            else:
                followers = history[end + 1 :]
                out[row] = followers[torch.arange(out.shape[1], device=out.device) % len(followers)]

    def _best_end(self, history: Tensor) -> int | None:
        """Return the position at which the best match ends."""
        ends = torch.arange(len(history) - 1, device=history.device)
        best = None
        for back in range(min(self.longest, len(history))):
            ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
            if not len(ends):
                break
            if back + 1 >= self.shortest:
                best = int(ends[-1])
        return best

    def reference_scratch(self) -> int:
        return 48 * self.histories.shape[1] + 64 * self.into.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _look_up_drafts,
                grid=lambda _: (len(self.slots),),
                args={
                    "drafts": out,
                    "histories": self.histories,
                    "slots": self.slots,
                    "draft_limits": self.draft_limits,
                    "slot_lengths": self.slot_lengths,
                    "last_sampled": self.last_sampled,
                    "most_positions": self.histories.shape[1],
                },
                constants={"SHORTEST": self.shortest, "LONGEST": self.longest},
                tiles=[{"BLOCK": 2048, "num_warps": 8}],
            )
        )


@triton.jit(do_not_specialize=["most_positions"])
def _look_up_drafts(
    drafts: tl.tensor,
    histories: tl.tensor,
    slots: tl.tensor,
    draft_limits: tl.tensor,
    slot_lengths: tl.tensor,
    last_sampled: tl.tensor,
    most_positions: int,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row. A match's rank is its length, and then its end."""
    row = tl.program_id(0)
    if tl.load(draft_limits + row) < 0:
        return
    slot = tl.load(slots + row)
    history = histories + slot.to(tl.int64) * most_positions
    last = tl.load(slot_lengths + slot)
    last_token = tl.load(last_sampled + slot)
    tl.store(history + last, last_token)
    ranks = tl.zeros([BLOCK], tl.int64)
    for first in range(0, last, BLOCK):
        end = first + tl.arange(0, BLOCK)
        matches = tl.load(history + end, end < last, -1) == last_token
        length = matches.to(tl.int64)
        for back in tl.static_range(1, LONGEST):
            wanted = tl.load(history + last - back, last >= back, 0)
            matches = tl.load(history + end - back, matches & (end >= back), -1) == wanted
            length += matches.to(tl.int64)
        ranks = tl.maximum(ranks, length * _ABOVE_ANY_POSITION + end)
    best = tl.max(ranks)
    is_found = best // _ABOVE_ANY_POSITION >= SHORTEST
    best_end = tl.where(is_found, best % _ABOVE_ANY_POSITION, last - 1)
    column = tl.arange(0, WIDEST_ROW)
    source = best_end + 1 + column % (last - best_end)
    draft = tl.where(source == last, last_token, tl.load(history + source, source < last, 0))
    tl.store(drafts + row * WIDEST_ROW + column, tl.where(is_found, draft, _NO_DRAFT))
