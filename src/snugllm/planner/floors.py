"""A floor is the least time that a model's steps can take on a machine, if routing is even."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from snugllm.kernels.backend import Target
from snugllm.kernels.codecs.matrix import Layout
from snugllm.kernels.operation import Operation, Out
from snugllm.kernels.roofline import Roofline
from snugllm.model.batch import at_once
from snugllm.model.builder import Builder
from snugllm.model.memory.arena import Arena
from snugllm.model.parts import KeyCost
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.planner.tracer import Tracer
from snugllm.spec.placement import Shard
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import Bucket


@dataclass(frozen=True)
class Floor:
    bounds: Mapping[str, float]  # the seconds that each resource needs

    @property
    def seconds(self) -> float:
        return max(self.bounds.values())

    @property
    def bound(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)


class MatrixUse(NamedTuple):
    layout: Layout
    uses: float  # the times that one token is multiplied by such a matrix
    is_routed: bool


class MainMatmul(NamedTuple):
    layout: Layout
    tokens: int  # of a prompt, that one such matrix gets
    share: float  # of the matmuls' arithmetic, that it stands for


@dataclass(frozen=True)
class Demands:
    """The first rank's steps read and compute this much. No other rank has more."""

    plan: Plan
    resident_experts: int  # bytes
    token_flops: float  # of the layers' matmuls and recurrences
    key_costs: Sequence[KeyCost]  # of attention and of indexers
    matrices: Sequence[MatrixUse]  # of the layers
    launches: int  # in one request's decode. On the CPU, these are operations.

    @classmethod
    def of(cls, plan: Plan, *, halves_fp8_blocks: bool = True) -> "Demands":
        """Trace the model on meta tensors, without its drafter. A GPU's fp8 instructions halve such arithmetic."""
        tracer = _CountingTracer(plan.target)
        model = replace(plan.model, drafter=None)
        arena = Arena(torch.device("meta"))
        program = Program(Builder(model, plan.limits, arena, Shard(plan.placement), plan.gpu, tracer.choose))
        program.rehearse(program.batch(tracer, Bucket.decoding(1), at_once()))
        blocks = [each.block for each in program.decoder.blocks if each.block]
        state_flops = sum(block.state_cost.flops for block in blocks if block.state_cost)
        matrices = list(_matrices_used(program, _chosen(plan)))
        flops = 0.0
        for layout, uses, _ in matrices:
            may_halve = halves_fp8_blocks or layout.group >= layout.columns
            flops += uses * layout.flops_per_token(plan.gpu if may_halve else None)
        return cls(
            plan=plan,
            resident_experts=sum(each.resident.routed_bytes for each in program.banks if each.resident),
            token_flops=state_flops + flops,
            key_costs=[cost for block in blocks for cost in block.key_costs],
            matrices=matrices,
            launches=tracer.launches,
        )

    def main_matmuls(self, prompt: int) -> list[MainMatmul]:
        """Return the matmuls that take the most arithmetic, among the dense ones and among the routed experts."""
        flops: dict[int, Counter[Layout]] = defaultdict(Counter)  # by the tokens that one matrix gets
        for layout, uses, is_routed in self.matrices:
            tokens = max(1, round(prompt * _chosen(self.plan))) if is_routed else prompt
            flops[tokens][layout] += round(uses * layout.flops_per_token(None))
        total = sum(each.total() for each in flops.values())
        return [MainMatmul(each.most_common(1)[0][0], tokens, each.total() / total) for tokens, each in flops.items()]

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
            bounds["bus"] = bounds["RAM"] * plan.host_bandwidth / plan.speeds.bus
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
            bounds["RAM"] = plan.reads.host * hit / chosen / plan.host_bandwidth
        return bounds


class _CountingTracer(Tracer):
    def __init__(self, target: Target) -> None:
        super().__init__(target, keep_launches=True)
        self.launches = 0

    def __call__(self, operation: Operation[Out]) -> Out:
        """An operation that makes no launch of Triton's goes to a library, which makes one."""
        out = super().__call__(operation)
        self.launches += max(1, len(self.launcher.launches))
        self.launcher.launches.clear()
        return out


def _matrices_used(program: Program, chosen: float) -> Iterator[MatrixUse]:
    for parameter in program.weights.parameters:
        if parameter.layout and parameter.role in ("matrix", "router"):
            is_stack = parameter.tensor.ndim == 3
            yield MatrixUse(parameter.layout, chosen * len(parameter.tensor) if is_stack else 1, is_routed=is_stack)
    for each in program.banks:
        if each.hosted and each.twice:  # The loop above has counted these in both memories.
            yield MatrixUse(each.hosted.gate_up.layout, -chosen * each.twice, is_routed=True)
            yield MatrixUse(each.hosted.down.layout, -chosen * each.twice, is_routed=True)
    for bank in (each.resident for each in program.banks if each.resident and each.resident.holds_shared):
        # Every token takes the shared expert, of which the loop above has counted only a share.
        yield MatrixUse(bank.gate_up.layout, 1 - chosen, is_routed=False)
        yield MatrixUse(bank.down.layout, 1 - chosen, is_routed=False)


def _chosen(plan: Plan) -> float:
    return plan.model.moe.chosen if plan.model.moe else 0


def _scores(tokens: int, window: int | None) -> float:
    """Return how many pairs of a query and a key a prompt has."""
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) / 2 + (tokens - seen) * seen
