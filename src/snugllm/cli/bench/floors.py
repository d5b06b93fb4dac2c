"""The least time that a model's steps can take on a machine, if routing is even."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from snugllm.cli.bench.roofline import Roofline
from snugllm.kernels.fp8 import FP8
from snugllm.llm import LLM
from snugllm.planner.plan import Plan
from snugllm.spec.model import AttentionSpec, LatentSpec
from snugllm.spec.sizes import ceil_div


@dataclass(frozen=True)
class Floor:
    bounds: Mapping[str, float]  # the seconds that each resource needs

    @property
    def seconds(self) -> float:
        return max(self.bounds.values())

    @property
    def bound(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)


@dataclass(frozen=True)
class Demands:
    """What one rank's steps read and compute."""

    plan: Plan
    resident_experts: int  # bytes
    token_flops: float  # of the layers' products

    @classmethod
    def of(cls, llm: LLM) -> "Demands":
        plan, flops = llm.plan, 0.0
        # An int4 byte has two weights, and fp8 instructions are twice as fast.
        worth = {torch.uint8: 2, FP8: 0.5 if plan.gpu and plan.gpu.fp8 else 1}
        program = llm.engine.runner.program
        for parameter in program.weights.parameters:
            if parameter.role in ("matrix", "router"):
                tensor = parameter.tensor
                used = _chosen(plan) if tensor.ndim == 3 else 1
                flops += 2 * used * tensor.numel() * worth.get(tensor.dtype, 1)
        return cls(plan, program.decoder.resident_bytes, flops)

    def decode(self, roofline: Roofline, batch: int, context: float) -> Floor:
        """One step."""
        cache = self.plan.device.items["kv_cache"] / self.plan.limits.kv_cache_tokens * batch * context
        return Floor(self._bounds(roofline, batch, batch * context, cache))

    def prefill(self, roofline: Roofline, tokens: int) -> Floor:
        """One prompt, in as many steps as the plan's budget makes of it."""
        plan = self.plan
        steps = ceil_div(tokens, plan.limits.max_num_batched_tokens)
        bounds = self._bounds(roofline, tokens / steps, tokens * (tokens + 1) / 2 / steps, 0)
        if plan.speeds and plan.placement.offload and tokens / steps >= plan.placement.offload.stream_threshold:
            bounds["bus"] = bounds["RAM"] * plan.speeds.ram / plan.speeds.bus
        return Floor({name: steps * seconds for name, seconds in bounds.items()})

    def _bounds(self, roofline: Roofline, tokens: float, scores: float, cache: float) -> dict[str, float]:
        plan, chosen = self.plan, _chosen(self.plan)
        hit = 1 - (1 - chosen) ** tokens
        size = plan.reads.device + (hit - chosen) * self.resident_experts + cache
        score_flops = sum(_score_flops(layer.attention) for layer in plan.model.layers) / plan.placement.ranks
        return {
            "memory": size / roofline.bandwidth,
            "arithmetic": (tokens * self.token_flops + scores * score_flops) / roofline.arithmetic,
            **({"RAM": plan.reads.host * hit / chosen / plan.speeds.ram} if plan.speeds else {}),
        }


def _chosen(plan: Plan) -> float:
    return plan.model.moe.chosen if plan.model.moe else 0


def _score_flops(spec: AttentionSpec | LatentSpec) -> int:
    """For one query and one key."""
    if isinstance(spec, LatentSpec):
        return 2 * spec.heads * (spec.nope_dim + spec.rope.width + spec.value_dim)
    return 4 * spec.heads * spec.head_dim
