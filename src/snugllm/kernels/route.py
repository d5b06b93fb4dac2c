"""Choosing each token's experts from the router's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32, likeliest first
    weights: Tensor  # [tokens, top_k] float32


@dataclass
class Route(Operation[Routing]):
    """The top of a softmax."""

    logits: Tensor  # [tokens, experts] float32
    top_k: int
    renormalise: bool

    def output(self) -> Routing:
        shape = (len(self.logits), self.top_k)
        return Routing(self.logits.new_empty(shape, dtype=torch.int32), self.logits.new_empty(shape))

    def reference(self, out: Routing) -> None:
        weights, experts = self.logits.softmax(-1).topk(self.top_k)
        out.experts.copy_(experts)
        out.weights.copy_(weights / weights.sum(-1, keepdim=True) if self.renormalise else weights)

    def reference_scratch(self) -> int:
        return 4 * (self.logits.numel() + 5 * len(self.logits) * self.top_k)

    def triton(self, out: Routing, launcher: Launcher) -> None:
        tokens, experts = self.logits.shape
        launcher(
            Launch(
                _route,
                grid=lambda _: (tokens,),
                args=(*out, self.logits),
                constants={"EXPERTS": experts, "TOP_K": self.top_k, "RENORMALISE": self.renormalise},
                tiles=[{"BLOCK": power_of_two(experts), "BLOCK_TOP": power_of_two(self.top_k), "num_warps": 1}],
            )
        )


@triton.jit
def _route(
    experts: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    logit = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    # NaN becomes finite, so that the choices are distinct experts whatever the input.
    logit = tl.where(expert < EXPERTS, tl.where(logit > -1e30, logit, -1e30), -float("inf"))

    rank = tl.arange(0, BLOCK_TOP)
    top_experts = tl.zeros((BLOCK_TOP,), tl.int32)
    top_logits = tl.full((BLOCK_TOP,), -float("inf"), tl.float32)
    left = logit
    for k in tl.static_range(TOP_K):
        best = tl.max(left)
        chosen = tl.min(tl.where(left == best, expert, BLOCK))
        top_experts = tl.where(rank == k, chosen, top_experts)
        top_logits = tl.where(rank == k, best, top_logits)
        left = tl.where(expert == chosen, -float("inf"), left)

    peak = tl.max(top_logits)
    mass = tl.sum(tl.exp(top_logits - peak)) if RENORMALISE else tl.sum(tl.exp(logit - peak))
    tl.store(experts + token * TOP_K + rank, top_experts, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, tl.exp(top_logits - peak) / mass, rank < TOP_K)
