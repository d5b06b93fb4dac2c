"""This operation chooses each token's experts from the router's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.activation import softplus
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launch, Launcher, power_of_two, present, switches
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.routing import RouterSpec

_NEVER = tl.constexpr(-float("inf"))
_LEAST_KEY = tl.constexpr(-(2**31))
_MANY_EXPERTS = tl.constexpr(256)
_SCORING_IDS = {"softmax": 0, "sigmoid": 1, "sqrtsoftplus": 2}  # as in csrc/arguments.h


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
    """The result is the experts of each token, with their weights.

    With `gate_columns`, a token also takes the shared expert, last. Its number follows those of the routed experts, and
    so does its logit, whose sigmoid is its weight.
    """

    logits: Tensor  # [tokens, experts + gate_columns] float32
    spec: RouterSpec
    bias: Tensor | None = None  # [experts] float32, which sways the choice and not the weights
    visible: Tensor | None = None  # [tokens] int32; 0 for padding, which is given no experts
    logit_bias: Tensor | None = None  # [experts] float32, added to the logits
    expert_scales: Tensor | None = None  # [experts] float32, which multiply the final weights
    gate_columns: int = 0
    # With hash routing, a token takes the experts in its row of this table, and the scores give only their weights.
    experts_by_token: Tensor | None = None  # [vocabulary, top_k] int32, distinct within a row
    token_ids: Tensor | None = None  # [tokens] int32

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    @property
    def experts(self) -> int:
        return self.logits.shape[1] - self.gate_columns

    def output(self) -> Routing:
        shape = (len(self.logits), self.spec.top_k + bool(self.gate_columns))
        return Routing(experts=self.logits.new_empty(shape, dtype=torch.int32), weights=self.logits.new_empty(shape))

    def reference(self, out: Routing) -> None:
        spec = self.spec
        scores = self.logits[:, : self.experts]
        if self.logit_bias is not None:
            scores = scores + self.logit_bias
        scores = _scored(scores, spec)
        merits = scores if self.bias is None else scores + self.bias
        if spec.top_groups < spec.groups:
            grouped = merits.unflatten(1, (spec.groups, -1))
            group_merits = grouped.amax(-1) if spec.is_softmax else grouped.topk(2).values.sum(-1)
            closed = torch.ones_like(group_merits, dtype=torch.bool)
            closed.scatter_(1, group_merits.topk(spec.top_groups).indices, False)
            merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        experts = merits.topk(spec.top_k).indices
        if self.experts_by_token is not None:
            experts = self.experts_by_token[self.token_ids].long()
        weights = scores.gather(1, experts)
        if spec.renormalise:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        weights *= spec.scale
        if self.expert_scales is not None:
            weights *= self.expert_scales[experts]
        out.experts[:, : spec.top_k] = experts
        out.weights[:, : spec.top_k] = weights
        if self.gate_columns:
            out.experts[:, -1] = self.experts
            out.weights[:, -1] = self.logits[:, self.experts].sigmoid()
        if self.visible is not None:
            out.experts.masked_fill_(self.visible[:, None] == 0, -1)

    def reference_scratch(self) -> int:
        return 4 * (3 * self.logits.numel() + len(self.logits) * (6 * self.spec.top_k + 8 * self.spec.groups))

    def native(self, out: Routing) -> None:
        spec = self.spec
        native.call(
            "route",
            chosen=out.experts,
            visible=self.visible,
            weights=out.weights,
            logits=self.logits,
            bias=self.bias,
            logit_bias=self.logit_bias,
            expert_scales=self.expert_scales,
            experts_by_token=self.experts_by_token,
            token_ids=self.token_ids,
            tokens=len(self.logits),
            experts=self.experts,
            gate_columns=self.gate_columns,
            top_k=spec.top_k,
            groups=spec.groups,
            top_groups=spec.top_groups,
            scoring=_SCORING_IDS[spec.scoring],
            renormalise=spec.renormalise,
            scale=spec.scale,
            scratch=native.scratch(self.native_scratch()),
        )

    def native_scratch(self) -> int:
        return 4 * (2 * self.experts + self.spec.groups)

    def triton(self, out: Routing, launcher: Launcher) -> None:
        spec = self.spec
        groups = spec.groups if spec.top_groups < spec.groups else 1
        members = self.experts // groups
        launcher(
            Launch(
                _route,
                grid=lambda _: (len(self.logits),),
                args={
                    "experts": out.experts,
                    "weights": out.weights,
                    "logits": self.logits,
                    "bias": self.bias,
                    "visible": self.visible,
                    "scale": float(spec.scale),
                    **present(logit_bias=self.logit_bias, expert_scales=self.expert_scales),
                    **present(experts_by_token=self.experts_by_token, token_ids=self.token_ids),
                },
                constants={
                    "GROUPS": groups,
                    "MEMBERS": members,
                    "TOP_GROUPS": spec.top_groups,
                    "TOP_K": spec.top_k,
                    "SIGMOID": spec.scoring == "sigmoid",
                    "RENORMALISE": spec.renormalise,
                    **({"GATE_COLUMNS": self.gate_columns} if self.gate_columns else {}),
                    **switches(SQRT_SOFTPLUS=spec.scoring == "sqrtsoftplus"),
                },
                tiles=[{"BLOCK_GROUPS": power_of_two(groups), "BLOCK_MEMBERS": power_of_two(members), "num_warps": 1}],
            )
        )


def _scored(logits: Tensor, spec: RouterSpec) -> Tensor:
    match spec.scoring:
        case "softmax":
            return logits.softmax(-1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return torch.nn.functional.softplus(logits).sqrt_()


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
def _rank_experts(key: tl.tensor, expert: tl.tensor, TOP_K: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    """Return each expert's place among the best, or TOP_K if it has none. Of equal ones, the first wins."""
    rank = tl.full(key.shape, TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        chosen = expert == tl.min(tl.where(key == tl.max(key), expert, EXPERTS))
        rank = tl.where(chosen, k, rank)
        key = tl.where(chosen, _LEAST_KEY, key)
    return rank


@triton.jit
def _rank_values(key: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Return the same with one reduction for each place and not two, but let equal experts share a place."""
    rank = tl.zeros_like(key)
    remaining = key
    for _ in tl.static_range(TOP_K):
        is_lower = key < tl.max(remaining)
        rank += is_lower.to(tl.int32)
        remaining = tl.where(is_lower, key, _LEAST_KEY)
    return rank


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
    logit_bias: tl.tensor = None,
    expert_scales: tl.tensor = None,
    GATE_COLUMNS: tl.constexpr = 0,
    SQRT_SOFTPLUS: tl.constexpr = False,
    experts_by_token: tl.tensor = None,
    token_ids: tl.tensor = None,
    launch_pdl: tl.constexpr = False,
) -> None:
    EXPERTS: tl.constexpr = GROUPS * MEMBERS
    TAKEN: tl.constexpr = TOP_K + min(GATE_COLUMNS, 1)
    token = tl.program_id(0).to(tl.int64)
    logits += token * (EXPERTS + GATE_COLUMNS)
    experts += token * TAKEN
    weights += token * TAKEN
    group = tl.arange(0, BLOCK_GROUPS)[:, None]
    member = tl.arange(0, BLOCK_MEMBERS)[None, :]
    real = (group < GROUPS) & (member < MEMBERS)
    expert = tl.where(real, group * MEMBERS + member, EXPERTS)
    sway = 0.0 if bias is None else tl.load(bias + expert, real, 0.0)
    is_padding = False if visible is None else tl.load(visible + token) == 0
    if logit_bias is not None:
        offset = tl.load(logit_bias + expert, real, 0.0)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert, real, 0.0)
    if experts_by_token is not None:
        listed = experts_by_token + tl.load(token_ids + token) * TOP_K
        listed_rank = tl.full(expert.shape, TOP_K, tl.int32)
        for k in tl.static_range(TOP_K):
            listed_rank = tl.where(expert == tl.load(listed + k), k, listed_rank)
    take_turn(launch_pdl)
    logit = tl.load(logits + expert, real, _NEVER)
    if GATE_COLUMNS > 0:
        gate = tl.load(logits + EXPERTS)
    if logit_bias is not None:
        logit += offset
    if SIGMOID:
        score = tl.sigmoid(logit)
    elif SQRT_SOFTPLUS:
        score = tl.sqrt(softplus(logit))
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    merit = (score if SIGMOID or SQRT_SOFTPLUS else logit) + sway
    # NaN becomes finite, so that the choices are distinct experts whatever the input.
    merit = tl.where(real, tl.where(merit > -1e30, merit, -1e30), _NEVER)
    if GROUPS > 1:
        merit = tl.where(_open_groups(merit, TOP_GROUPS, SIGMOID or SQRT_SOFTPLUS)[:, None], merit, _NEVER)

    # Merits become integers in the same order, because a warp finds the largest of those in one instruction.
    key = merit.to(tl.int32, bitcast=True)
    key ^= key >> 31 & 0x7FFFFFFF
    if experts_by_token is not None:
        rank = listed_rank
    elif EXPERTS >= _MANY_EXPERTS and TOP_K < EXPERTS:
        rank = _rank_values(key, TOP_K)
        if tl.sum((rank < TOP_K).to(tl.int32)) > TOP_K:  # Some of the best are equal.
            rank = _rank_experts(key, expert, TOP_K, EXPERTS)
    else:
        rank = _rank_experts(key, expert, TOP_K, EXPERTS)
    if RENORMALISE:
        score /= tl.sum(tl.where(rank < TOP_K, score, 0.0)) + 1e-20
    tl.store(experts + rank, tl.where(is_padding, -1, expert), rank < TOP_K)
    tl.store(weights + rank, score * scale, rank < TOP_K)
    if GATE_COLUMNS > 0:
        tl.store(experts + TOP_K, tl.where(is_padding, -1, EXPERTS))
        tl.store(weights + TOP_K, tl.sigmoid(gate))
