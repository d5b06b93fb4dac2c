"""This predicts a plan's speed for one user, from its floors and a few measured constants.

docs/performance.md says where each constant was measured, and how far the predictions are off.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from snugllm.kernels.experts.admit import duration
from snugllm.kernels.roofline import Roofline
from snugllm.planner.expert_costs import expert_costs
from snugllm.planner.floors import Demands
from snugllm.planner.plan import Plan
from snugllm.spec.catalogue import arithmetic_of
from snugllm.spec.formats import PLAIN
from snugllm.spec.machine import Speeds
from snugllm.spec.sizes import ceil_div

_GPU_PROMPT = 4096
CPU_PROMPT = 512
_CONTEXT = 128  # of the decode


class _Shares(NamedTuple):
    """Kernels reach these shares of what the hardware allows."""

    gpu_memory: float
    gpu_arithmetic: float
    ram: float  # unless the kernels themselves were timed
    bus: float


_UNQUANTISED = _Shares(gpu_memory=0.9, gpu_arithmetic=0.55, ram=0.93, bus=0.94)
_QUANTISED = _UNQUANTISED._replace(gpu_arithmetic=0.4, ram=0.8)

# These are in seconds.
_LAUNCH = 1.75e-6  # that a kernel adds to a graph, beyond its reads
_HAND_OFF = 45e-6  # of one layer's tokens to the CPU, and back
_CPU_OPERATION = 10e-6  # beyond its reads
_CPU_LOGIT = 13e-9  # to sample from


class Rate(NamedTuple):
    tokens: float  # a second
    bound: str  # what takes the most time

    @classmethod
    def of(cls, tokens: float, seconds: Mapping[str, float]) -> "Rate":
        """The `seconds` are by cause, and follow one another."""
        return cls(tokens / sum(seconds.values()), bound=max(seconds, key=seconds.__getitem__))


@dataclass(frozen=True)
class Speed:
    decode: Rate
    prefill: Rate | None  # unless the GPU's arithmetic is unknown
    prompt: int  # tokens of that prefill
    host: Speeds | None  # if the CPU computes

    def of_role(self, role: str) -> dict[str, Rate]:
        """Return the known rates of the phases that such a node does, decode first."""
        rates = {"decode": self.decode, "prefill": self.prefill}
        return {phase: rate for phase, rate in rates.items() if rate and role in ("both", phase)}


def speed_to_json(speed: Speed | None) -> dict[str, Any]:
    if speed is None:
        return {"speed": None, "speed_bounds": None}
    rates = {"decode": speed.decode, "prefill": speed.prefill}
    return {
        "speed": {phase: rate.tokens if rate else None for phase, rate in rates.items()},
        "speed_bounds": {phase: rate.bound if rate else None for phase, rate in rates.items()},
    }


def usual_prompt(plan: Plan) -> int:
    """Return the length of prompt that is predicted and timed. It leaves room for a token of the answer."""
    usual = _GPU_PROMPT if plan.gpu else CPU_PROMPT
    return max(1, min(usual, plan.limits.max_model_len - 1))


def expected_speed(plan: Plan, host: Speeds) -> Speed | None:
    """Return None for a plan that cannot run, or whose GPU has no known bandwidth."""
    gpu = plan.gpu
    if not (plan.fits and plan.servable) or (gpu and not gpu.bandwidth):
        return None
    demands = Demands.of(plan, halves_fp8_blocks=False)  # With a scale for each block, fp8 is no faster than int4.
    is_quantised = any(name != PLAIN.name for name in plan.weight_formats)
    shares = _QUANTISED if is_quantised else _UNQUANTISED
    reading = replace(host, ram=host.ram if host.measured else shares.ram * host.ram, bus=shares.bus * host.bus)
    prompt = usual_prompt(plan)
    if gpu is None:
        return Speed(*_on_cpu(demands, reading, prompt), prompt, host)
    arithmetic = arithmetic_of(gpu)
    ways = plan.placement.ranks_per_gpu
    roofline = Roofline(
        bandwidth=shares.gpu_memory * (gpu.bandwidth or 0) / ways,
        arithmetic=shares.gpu_arithmetic * (arithmetic or 1) / ways,
    )
    prefill = _gpu_prefill(demands, roofline, reading, prompt) if arithmetic else None
    return Speed(_gpu_decode(demands, roofline, reading), prefill, prompt, host if plan.placement.offload else None)


def _on_cpu(demands: Demands, host: Speeds, prompt: int) -> tuple[Rate, Rate]:
    """A node's ranks share its RAM and its cores."""
    ranks = len(demands.plan.placement.ranks_on(0))
    roofline = Roofline(host.ram / ranks, 2 * host.arithmetic / ranks)
    decode = demands.decode(roofline, batch=1, context=_CONTEXT).bounds
    prefill = demands.prefill(roofline, prompt).bounds
    small_operations = demands.launches * _CPU_OPERATION + demands.plan.model.vocab_size * _CPU_LOGIT
    return (
        Rate.of(1, {"RAM": decode["memory"], "small operations": small_operations}),
        Rate.of(prompt, {"RAM": prefill["memory"], "arithmetic": prefill["arithmetic"]}),
    )


def _gpu_decode(demands: Demands, roofline: Roofline, host: Speeds) -> Rate:
    plan = demands.plan
    seconds = {
        "GPU memory": demands.decode(roofline, batch=1, context=_CONTEXT).bounds["memory"],
        "kernel launches": demands.launches * _LAUNCH,
    }
    if plan.placement.offload and plan.model.moe:
        # The GPU reads its own experts while the CPU reads the others.
        own_experts = plan.model.moe.chosen * demands.resident_experts / roofline.bandwidth
        seconds["RAM"] = plan.reads.host / host.ram * _share_left_by_bus(plan, host)
        seconds["GPU memory"] -= min(own_experts, seconds["RAM"])
        seconds["hand-offs"] = _HAND_OFF * sum(bool(block.moe) for _, block in plan.model.blocks)
    return Rate.of(1, seconds)


def _share_left_by_bus(plan: Plan, host: Speeds) -> float:
    """Return the share of the CPU's time that is left, where the bus takes some whole experts of each layer."""
    offload = plan.placement.offload
    moe = plan.model.moe
    if not (offload and offload.caches_experts and moe):
        return 1
    top_k = moe.router.top_k
    missing = 1 - offload.gpu_experts / moe.experts
    mean = 0.0
    for misses in range(top_k + 1):
        chance = math.comb(top_k, misses) * missing**misses * (1 - missing) ** (top_k - misses)
        choices = range(min(misses, offload.gpu_experts) + 1)
        mean += chance * min(duration(copies, misses, offload.fetch_cost) for copies in choices)
    return max(mean / (top_k * missing), host.ram / (host.ram + host.beside_bus))


def _gpu_prefill(demands: Demands, roofline: Roofline, host: Speeds, prompt: int) -> Rate:
    plan = demands.plan
    steps = ceil_div(prompt, plan.limits.max_num_batched_tokens)
    floor = demands.prefill(roofline, prompt).bounds
    on_gpu = {
        "GPU memory": floor["memory"],
        "arithmetic": floor["arithmetic"],
        "kernel launches": steps * demands.launches * _LAUNCH,
    }
    offload = plan.placement.offload
    if offload is None:
        return Rate.of(prompt, on_gpu)
    costs = expert_costs(plan.model, host)
    experts = costs.how_many(plan.reads.host)
    if prompt // steps < offload.stream_threshold:
        return Rate.of(prompt, on_gpu | {"the CPU": steps * experts * costs.on_cpu(prompt // steps)})
    streaming = Rate.of(prompt, {"the bus": steps * experts * costs.streamed})  # The copies run beside the GPU's work.
    return min(streaming, Rate.of(prompt, on_gpu))
