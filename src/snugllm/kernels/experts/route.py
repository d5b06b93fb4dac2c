"""This operation chooses each token's experts from the router's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.routing import RouterSpec

_NEVER = tl.constexpr(-float("inf"))


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32, best first; -1 for padding
    weights: Tensor  # [tokens, top_k] float32

    def slots(self, slot_of: Tensor) -> Tensor:
        """Return the slot of each of `experts`, or -1 for padding and for an expert that is elsewhere."""
        return slot_of[self.experts].masked_fill_(self.experts < 0, -1)


@triton.jit
def find_slot(slot_of: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Return what `Routing.slots` does."""
    return tl.load(slot_of + expert, expert >= 0, -1)


@dataclass
class Route(Operation[Routing]):
    """The result is the experts of each token, with their weights."""

    logits: Tensor  # [tokens, experts] float32
    spec: RouterSpec
    bias: Tensor | None = None  # [experts] float32, which sways the choice and not the weights
    visible: Tensor | None = None  # [tokens] int32; 0 for padding, which is given no experts

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Routing:
        shape = (len(self.logits), self.spec.top_k)
        return Routing(experts=self.logits.new_empty(shape, dtype=torch.int32), weights=self.logits.new_empty(shape))

    def reference(self, out: Routing) -> None:
        spec = self.spec
        scores = self.logits.sigmoid() if spec.sigmoid else self.logits.softmax(-1)
        merits = scores if self.bias is None else scores + self.bias
        if spec.top_groups < spec.groups:
            grouped = merits.unflatten(1, (spec.groups, -1))
            group_merits = grouped.topk(2).values.sum(-1) if spec.sigmoid else grouped.amax(-1)
            closed = torch.ones_like(group_merits, dtype=torch.bool)
            closed.scatter_(1, group_merits.topk(spec.top_groups).indices, False)
            merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        experts = merits.topk(spec.top_k).indices
        weights = scores.gather(1, experts)
        if spec.renormalise:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        out.experts.copy_(experts)
        torch.mul(weights, spec.scale, out=out.weights)
        if self.visible is not None:
            out.experts.masked_fill_(self.visible[:, None] == 0, -1)

    def reference_scratch(self) -> int:
        return 4 * (3 * self.logits.numel() + len(self.logits) * (6 * self.spec.top_k + 8 * self.spec.groups))

    def native(self, out: Routing) -> None:
        tokens, experts = self.logits.shape
        spec = self.spec
        native.call(
            "route",
            chosen=out.experts,
            visible=self.visible,
            weights=out.weights,
            logits=self.logits,
            bias=self.bias,
            tokens=tokens,
            experts=experts,
            top_k=spec.top_k,
            groups=spec.groups,
            top_groups=spec.top_groups,
            sigmoid=spec.sigmoid,
            renormalise=spec.renormalise,
            scale=spec.scale,
            scratch=native.scratch(self.native_scratch()),
        )

    def native_scratch(self) -> int:
        return 4 * (2 * self.logits.shape[1] + self.spec.groups)

    def triton(self, out: Routing, launcher: Launcher) -> None:
        tokens, experts = self.logits.shape
        spec = self.spec
        groups = spec.groups if spec.top_groups < spec.groups else 1
        members = experts // groups
        launcher(
            Launch(
                _route,
                grid=lambda _: (tokens,),
                args={
                    "experts": out.experts,
                    "weights": out.weights,
                    "logits": self.logits,
                    "bias": self.bias,
                    "visible": self.visible,
                    "scale": float(spec.scale),
                },
                constants={
                    "GROUPS": groups,
                    "MEMBERS": members,
                    "TOP_GROUPS": spec.top_groups,
                    "TOP_K": spec.top_k,
                    "SIGMOID": spec.sigmoid,
                    "RENORMALISE": spec.renormalise,
                },
                tiles=[{"BLOCK_GROUPS": power_of_two(groups), "BLOCK_MEMBERS": power_of_two(members), "num_warps": 1}],
            )
        )


@triton.jit
def _open_groups(merit: tl.tensor, TOP_GROUPS: tl.constexpr, TWO_BEST: tl.constexpr) -> tl.tensor:
    """Tell whether each row is among the best, going by its best member or by the sum of its best two."""
    group = tl.arange(0, merit.shape[0])
    member = tl.arange(0, merit.shape[1])[None, :]
    total = tl.max(merit, axis=1)
    if TWO_BEST:
        total += tl.max(tl.where(member == tl.argmax(merit, axis=1)[:, None], _NEVER, merit), axis=1)
    own = total[:, None]
    other = total[None, :]
    beaten = (other > own) | (other == own) & (group[None, :] < group[:, None])
    return tl.sum(beaten.to(tl.int32), axis=1) < TOP_GROUPS


@triton.jit
def _route(
    experts: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    visible: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, BLOCK_GROUPS)[:, None]
    member = tl.arange(0, BLOCK_MEMBERS)[None, :]
    real = (group < GROUPS) & (member < MEMBERS)
    expert = tl.where(real, group * MEMBERS + member, GROUPS * MEMBERS)
    sway = 0.0 if bias is None else tl.load(bias + expert, real, 0.0)
    is_padding = False if visible is None else tl.load(visible + token) == 0
    take_turn(launch_pdl)
    logit = tl.load(logits + token * GROUPS * MEMBERS + expert, real, _NEVER)
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    merit = (score if SIGMOID else logit) + sway
    # NaN becomes finite, so that the choices are distinct experts whatever the input.
    merit = tl.where(real, tl.where(merit > -1e30, merit, -1e30), _NEVER)
    if GROUPS > 1:
        merit = tl.where(_open_groups(merit, TOP_GROUPS, SIGMOID)[:, None], merit, _NEVER)

    # Merits become integers in the same order, because a warp finds the largest of those in one instruction.
    key = merit.to(tl.int32, bitcast=True)
    key ^= key >> 31 & 0x7FFFFFFF
    rank = tl.full(key.shape, TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        chosen = expert == tl.min(tl.where(key == tl.max(key), expert, GROUPS * MEMBERS))
        rank = tl.where(chosen, k, rank)
        key = tl.where(chosen, -(2**31), key)
    if RENORMALISE:
        score /= tl.sum(tl.where(rank < TOP_K, score, 0.0)) + 1e-20
    tl.store(experts + token * TOP_K + rank, tl.where(is_padding, -1, expert), rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, score * scale, rank < TOP_K)
