"""A draft is accepted if it is the very token that was sampled in its place, so drafts never change an answer."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.rows.place import WIDEST_ROW
from snugllm.kernels.sampling.sample import ONCE_IN_ANSWER
from snugllm.spec.step import UNSAMPLED

OUTCOME_HEADER = 2
"""A row of outcomes has the number of its tokens that count, and that of its drafts. Then come the tokens."""

_HEADER = tl.constexpr(OUTCOME_HEADER)
_UNSAMPLED = tl.constexpr(UNSAMPLED)
_ONCE_IN_ANSWER = tl.constexpr(ONCE_IN_ANSWER)


@dataclass
class AcceptRows(Operation[Tensor]):
    """Take each span's samples as far as its drafts were right, and bring its slot up to date.

    Its first token stays computed even if it is UNSAMPLED. All tensors but the first are int32.
    """

    sampled: Tensor  # [rows * width] int64: the tokens that follow each span's last `width`
    width: int
    slots: Tensor  # [rows]
    query_starts: Tensor  # [rows + 1]
    lengths: Tensor  # [rows] with all of a row's tokens; 0 for padding
    tokens: Tensor
    in_use: Tensor

    # It changes these.
    visible: Tensor  # [tokens] becomes 0 for a draft that is rejected or absent
    following: Tensor  # [tokens] gets the samples where it was negative
    decode_lengths: Tensor  # [rows] loses the rejected drafts
    slot_lengths: Tensor  # [slots]
    last_sampled: Tensor  # [slots]
    seen: Tensor  # as `Sample` reads it
    into: Tensor  # [rows, OUTCOME_HEADER + width]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        rows = int(self.lengths.count_nonzero())
        slots = self.slots[:rows]
        column = torch.arange(self.width, device=out.device)
        places = self.query_starts[1 : rows + 1, None] - self.width + column
        sampled = self.sampled[: rows * self.width].view(rows, self.width).int()
        in_use = self.in_use[places] > 0
        is_right = in_use & (sampled != UNSAMPLED)
        is_right[:, 1:] &= self.tokens[places[:, 1:]] == sampled[:, :-1]
        counts = is_right.cumprod(1).sum(1, dtype=torch.int32)
        out[:rows, 0] = counts
        out[:rows, 1] = in_use.sum(1) - 1
        out[:rows, OUTCOME_HEADER:] = sampled

        sampled.clamp_(min=0)  # The next step must not look NO_TOKEN up.
        computed = counts.clamp(min=1)
        self.slot_lengths[slots] = self.lengths[:rows] - self.width + computed
        self.last_sampled[slots] = sampled.gather(1, computed[:, None].long() - 1)[:, 0]
        self.following[places] = torch.where(self.following[places] < 0, sampled, self.following[places])
        additions = ONCE_IN_ANSWER * (column < counts[:, None]).int()
        self.seen.index_put_((slots[:, None], sampled), additions, accumulate=True)
        if self.width > 1:
            self.visible[places] *= column < computed[:, None]
            self.decode_lengths[:rows] = self.slot_lengths[slots]

    def reference_scratch(self) -> int:
        return 256 * len(self.slots) * self.width

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _accept_rows,
                grid=lambda _: (len(self.slots),),
                args={
                    "outcomes": out,
                    "sampled": self.sampled,
                    "slots": self.slots,
                    "query_starts": self.query_starts,
                    "lengths": self.lengths,
                    "tokens": self.tokens,
                    "in_use": self.in_use,
                    "visible": self.visible,
                    "following": self.following,
                    "decode_lengths": self.decode_lengths,
                    "slot_lengths": self.slot_lengths,
                    "last_sampled": self.last_sampled,
                    "seen": self.seen,
                    "width": self.width,
                    "vocab": self.seen.shape[1],
                },
                constants={},
                tiles=[{"num_warps": 1}],
            )
        )


@triton.jit(do_not_specialize=["width", "vocab"])
def _accept_rows(
    outcomes: tl.tensor,
    sampled: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    in_use: tl.tensor,
    visible: tl.tensor,
    following: tl.tensor,
    decode_lengths: tl.tensor,
    slot_lengths: tl.tensor,
    last_sampled: tl.tensor,
    seen: tl.tensor,
    width: int,
    vocab: int,
) -> None:
    """A program takes one row."""
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    if length == 0:
        return
    slot = tl.load(slots + row)
    column = tl.arange(0, WIDEST_ROW)
    inside = column < width
    is_draft = inside & (column > 0)
    place = tl.load(query_starts + row + 1) - width + column
    sample = tl.load(sampled + row * width + column, inside, 0).to(tl.int32)
    sample_before = tl.load(sampled + row * width + column - 1, is_draft, 0)
    is_used = tl.load(in_use + place, inside, 0) > 0
    is_right = is_used & (sample != _UNSAMPLED) & (tl.load(tokens + place, is_draft, 0) == sample_before)
    count = tl.min(tl.where(is_right, WIDEST_ROW, column))
    outcome = outcomes + row * (_HEADER + width)
    tl.store(outcome, count)
    tl.store(outcome + 1, tl.sum(is_used.to(tl.int32)) - 1)
    tl.store(outcome + _HEADER + column, sample, inside)

    sample = tl.maximum(sample, 0)
    computed = tl.maximum(count, 1)
    tl.store(slot_lengths + slot, length - width + computed)
    tl.store(last_sampled + slot, tl.sum(tl.where(column == computed - 1, sample, 0)))
    tl.store(following + place, sample, tl.load(following + place, inside, 0) < 0)
    tl.atomic_add(seen + slot.to(tl.int64) * vocab + sample, _ONCE_IN_ANSWER, column < count, sem="relaxed")
    if width > 1:
        tl.store(visible + place, 0, inside & (column >= computed))
        tl.store(decode_lengths + row, length - width + computed)
