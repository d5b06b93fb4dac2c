"""A floor is the least time that a model's steps can take on a machine, if routing is even."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snugllm.cli.bench.roofline import Roofline
from snugllm.llm import LLM
from snugllm.model.parts import KeyCost
from snugllm.planner.plan import Plan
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
    """One rank's steps read and compute this much."""

    plan: Plan
    resident_experts: int  # bytes
    token_flops: float  # of the layers' matmuls and recurrences
    key_costs: Sequence[KeyCost]  # of attention and of indexers

    @classmethod
    def of(cls, llm: LLM) -> "Demands":
        plan = llm.plan
        program = llm.engine.runner.program
        blocks = [each.block for each in program.decoder.blocks if each.block]
        flops = float(sum(block.state_cost.flops for block in blocks if block.state_cost))
        for parameter in program.weights.parameters:
            if parameter.layout and parameter.role in ("matrix", "router"):
                tensor = parameter.tensor
                used = _chosen(plan) * len(tensor) if tensor.ndim == 3 else 1
                flops += used * parameter.layout.flops_per_token(plan.gpu)
        for bank in (each.resident for each in program.banks if each.resident and each.resident.holds_shared):
            # Every token takes the shared expert, of which the loop above has counted only a share.
            layouts = (bank.gate_up.layout, bank.down.layout)
            flops += (1 - _chosen(plan)) * sum(layout.flops_per_token(plan.gpu) for layout in layouts)
        return cls(
            plan=plan,
            resident_experts=sum(each.resident.routed_bytes for each in program.banks if each.resident),
            token_flops=flops,
            key_costs=[cost for block in blocks for cost in block.key_costs],
        )

    def decode(self, roofline: Roofline, batch: int, context: float) -> Floor:
        """Return the floor of one step."""
        cache_bytes = float(batch * self.plan.reads.states)
        attention_flops = 0.0
        for cost in self.key_costs:
            keys = batch * min(context, cost.window or context)
            cache_bytes += keys * cost.bytes
            attention_flops += keys * cost.flops
        return Floor(self._bounds(roofline, tokens=batch, attention_flops=attention_flops, cache_bytes=cache_bytes))

    def prefill(self, roofline: Roofline, tokens: int) -> Floor:
        """Return the floor of one prompt, in as many steps as the plan's budget makes of it."""
        plan = self.plan
        offload = plan.placement.offload
        steps = ceil_div(tokens, plan.limits.max_num_batched_tokens)
        attention_flops = sum(cost.flops * _scores(tokens, cost.window) for cost in self.key_costs)
        bounds = self._bounds(
            roofline, tokens=tokens / steps, attention_flops=attention_flops / steps, cache_bytes=plan.reads.states
        )
        if plan.speeds and offload and tokens / steps >= offload.stream_threshold:
            bounds["bus"] = bounds["RAM"] * plan.speeds.ram / plan.speeds.bus
        return Floor({name: steps * seconds for name, seconds in bounds.items()})

    def _bounds(
        self, roofline: Roofline, *, tokens: float, attention_flops: float, cache_bytes: float
    ) -> dict[str, float]:
        plan = self.plan
        chosen = _chosen(plan)
        hit = 1 - (1 - chosen) ** tokens  # the share of the experts that some token chooses
        size = plan.reads.device + (hit - chosen) * self.resident_experts + cache_bytes
        bounds = {
            "memory": size / roofline.bandwidth,
            "arithmetic": (tokens * self.token_flops + attention_flops) / roofline.arithmetic,
        }
        if plan.speeds:
            bounds["RAM"] = plan.reads.host * hit / chosen / plan.speeds.ram
        return bounds


def _chosen(plan: Plan) -> float:
    return plan.model.moe.chosen if plan.model.moe else 0


def _scores(tokens: int, window: int | None) -> float:
    """Return how many pairs of a query and a key a prompt has."""
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) / 2 + (tokens - seen) * seen
