"""A group's key is a mean of its tokens' rows. It is made by the group's last token, and seen only from there on."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.turn import Turning, turn
from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two, present
from snugllm.kernels.norm import layer_normed
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.recent import RecentRows, find_place, find_rows

_ROWS_AT_ONCE = 256  # in the reference, unless one group has more
_PROGRAM_ELEMENTS = 8192


@dataclass
class PoolGroups(Operation[Tensor]):
    """Write the key of each group that the step completes, turned to the position of the group's first token.

    With a `position_bias`, a row's values are followed by as many gates, and each channel's mean is weighted by the
    softmax of its gates. If groups overlap, a row has two keys' worth of each. The first serves the next group.
    """

    rows: RecentRows
    first_column: int  # of the values in a row
    ratio: int  # the tokens in a group
    turning: Turning
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for a token that is to store nothing
    into: Tensor  # [keys, width]: a key's row is its last token's location over the ratio
    by_token: bool = False  # If so, that row is the token's index in the step.
    position_bias: Tensor | None = None  # [ratio, the values of a row] float32, added to the gates
    overlaps: bool = False
    # These are those of any LayerNorm of each row's values, in float32.
    row_norm_weight: Tensor | None = None
    row_norm_bias: Tensor | None = None
    row_norm_eps: float = 0.0

    @property
    def _members(self) -> int:
        return self.ratio * (1 + self.overlaps)

    @property
    def _groups_at_once(self) -> int:
        return max(1, _ROWS_AT_ONCE // self._members)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        visible = self.rows.places.visible
        completing = ((self.locations >= 0) & (visible > 0) & (visible % self.ratio == 0)).nonzero()[:, 0]
        for first in range(0, len(completing), self._groups_at_once):
            tokens = completing[first : first + self._groups_at_once]
            keys = self.turning(self._means(tokens, out.shape[1])[:, None], visible[tokens] - self.ratio)[:, 0]
            rows = tokens if self.by_token else self.locations[tokens] // self.ratio
            as_bytes(out)[rows] = as_bytes(saturated(keys, out.dtype))

    def _means(self, tokens: Tensor, width: int) -> Tensor:
        ages = torch.arange(self._members, device=tokens.device).flip(0)
        rows = self.rows.before(tokens[:, None], ages)[..., self.first_column :]
        if self.position_bias is None:
            return rows[..., :width].float().mean(1)
        bias = self.position_bias.repeat(1 + self.overlaps, 1)
        values, gates = rows[..., : 2 * bias.shape[1]].float().chunk(2, dim=-1)
        gates = gates + bias
        if self.overlaps:
            values, gates = (
                torch.cat([each[:, : self.ratio, :width], each[:, self.ratio :, width:]], dim=1)
                for each in (values, gates)
            )
            gates[ages >= self.rows.places.visible[tokens, None]] = -torch.inf
        if self.row_norm_weight is not None:
            values = torch.layer_norm(values, (width,), self.row_norm_weight, self.row_norm_bias, self.row_norm_eps)
        return gates.softmax(1).mul_(values).sum(1)

    def reference_scratch(self) -> int:
        rows = min(len(self.locations), self._groups_at_once) * self._members
        return self.rows.scratch(rows) + 4 * 16 * rows * self.into.shape[1] + 32 * len(self.locations)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        width = out.shape[1]
        _, ring, pitch = self.rows.rings.shape
        block = power_of_two(width)
        block_members = min(self._members, power_of_two(_PROGRAM_ELEMENTS // block))
        launcher(
            Launch(
                _pool_groups,
                grid=lambda _: (len(self.locations),),
                args={
                    "out": as_bytes(out),
                    "rings": self.rows.rings,
                    "step_rows": self.rows.step_rows,
                    **self.rows.places.args,
                    "locations": self.locations,
                    **self.turning.args,
                    "row_norm_eps": float(self.row_norm_eps),
                    **present(position_bias=self.position_bias),
                    **present(row_norm_weight=self.row_norm_weight, row_norm_bias=self.row_norm_bias),
                },
                constants={
                    "RING": ring,
                    "PITCH": pitch,
                    "FIRST_COLUMN": self.first_column,
                    "WIDTH": width,
                    "RATIO": self.ratio,
                    "MEMBERS": self._members,
                    "BY_TOKEN": self.by_token,
                    **self.turning.constants,
                },
                tiles=[{"BLOCK_MEMBERS": block_members, "BLOCK": block, "num_warps": 4 if block_members < 16 else 8}],
            )
        )


@triton.jit(do_not_specialize=["has_prompts"])
def _pool_groups(
    out: tl.tensor,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    locations: tl.tensor,
    norm_weight: tl.tensor,
    rotations: tl.tensor,
    eps: float,
    row_norm_eps: float,
    RING: tl.constexpr,
    PITCH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    MEMBERS: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    TURNING: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
    position_bias: tl.tensor = None,
    row_norm_weight: tl.tensor = None,
    row_norm_bias: tl.tensor = None,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one token. It goes back through the group with an online softmax for each channel."""
    VALUES: tl.constexpr = MEMBERS // RATIO * WIDTH
    token = tl.program_id(0)
    location = tl.where(tl.load(visible + token) > 0, tl.load(locations + token), -1)
    place = find_place(token, visible, token_spans, slots, query_starts, has_prompts)
    position = place[1]
    take_turn(launch_pdl)
    if (location < 0) | ((position + 1) % RATIO != 0):
        return

    dim = tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((1, BLOCK), tl.float32)
    exp_sum = tl.zeros((1, BLOCK), tl.float32)
    running_max = tl.full((1, BLOCK), -float("inf"), tl.float32)
    for youngest in range(0, MEMBERS, BLOCK_MEMBERS):
        age = youngest + tl.arange(0, BLOCK_MEMBERS)[:, None]
        column = tl.where(age < RATIO, VALUES - WIDTH, 0) + dim
        sources = find_rows(rings, step_rows, place, age, RING, PITCH) + FIRST_COLUMN + column
        values = tl.load(sources, dim < WIDTH, 0.0).to(tl.float32)
        if row_norm_weight is not None:
            values = layer_normed(values, row_norm_weight, row_norm_bias, row_norm_eps, WIDTH)
        gates = tl.zeros_like(values)
        if position_bias is not None:
            gates = tl.load(position_bias + (RATIO - 1 - age % RATIO) * VALUES + column, dim < WIDTH, 0.0)
            gates = tl.where(age <= position, gates + tl.load(sources + VALUES, dim < WIDTH, 0.0), -float("inf"))
        new_max = tl.maximum(running_max, tl.max(gates, axis=0, keep_dims=True))
        weights = tl.exp(gates - new_max)
        rescale = tl.exp(running_max - new_max)
        total = total * rescale + tl.sum(weights * values, axis=0, keep_dims=True)
        exp_sum = exp_sum * rescale + tl.sum(weights, axis=0, keep_dims=True)
        running_max = new_max

    key = turn(total / exp_sum, position + 1 - RATIO, norm_weight, rotations, eps, WIDTH, TURNING)
    row = token if BY_TOKEN else location // RATIO
    tl.store(out + row.to(tl.int64) * WIDTH + dim, narrow(key, out.dtype.element_ty), dim < WIDTH)
