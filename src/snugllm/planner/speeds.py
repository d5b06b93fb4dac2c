"""What an expert in host memory costs on the CPU and over the bus, and so which steps should stream them."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from snugllm.kernels import native
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.weights.parameters import Weights
from snugllm.spec.machine import Machine, Speeds
from snugllm.spec.model import ModelSpec, MoeSpec
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload, Placement, Shard
from snugllm.spec.sizes import MIB, ceil_div
from snugllm.system.quotas import pins_little

_SUPPOSED = Speeds(bus=25e9, ram=100e9, arithmetic=0.5e12)  # PCIe 4 by 16, and a desktop's 16 cores
_SAMPLE = 512 * MIB  # of experts, which is more than a CPU's caches hold
_MOST_SAMPLED = 256
_MANY_TOKENS = 20  # for an expert, which is about where the two ways cost the same
_REPEATS, _PATIENCE = 3, 0.3


class Costs(NamedTuple):
    """Seconds that one expert takes."""

    speeds: Speeds
    moe: MoeSpec
    bytes: int
    weights: int

    @property
    def streamed(self) -> float:
        return self.bytes / self.speeds.bus

    def on_cpu(self, tokens: int) -> float:
        """On average, in a step of this many tokens."""
        share = self.moe.chosen
        read = (1 - (1 - share) ** tokens) * self.bytes / self.speeds.ram
        return read + tokens * share * self.weights / self.speeds.arithmetic

    @property
    def threshold(self) -> int:
        """The last power of two at which the CPU is ahead. Real routing is uneven, and costs it more than this."""
        return max((1 << power for power in range(4, 15) if self.on_cpu(1 << power) < self.streamed), default=16)


def expert_costs(model: ModelSpec, machine: Machine, options: Options) -> Costs:
    """The cache's type has no bearing on them, so a plan that tries another does not measure again."""
    return _costs(replace(model, cache_dtype=model.dtype), machine.probed, machine.speeds, options.cpu_threads)


@lru_cache(maxsize=8)
def _costs(model: ModelSpec, probed: bool, settled: Speeds | None, threads: int | None) -> Costs:
    assert model.moe
    size = _sample(model, Arena(torch.device("meta")), 1).expert_bytes
    weights = 3 * model.hidden_size * model.moe.width
    if settled or not probed:
        return Costs(settled or _SUPPOSED, model.moe, size, weights)
    native.set_threads(threads)
    return Costs(_measure(model, min(ceil_div(_SAMPLE, size), _MOST_SAMPLED), weights), model.moe, size, weights)


def _sample(model: ModelSpec, arena: Arena, experts: int) -> Bank:
    """In host memory, of the last layer's size and format. Its weights are zeros."""
    index, moe = max((i, layer.mlp) for i, layer in enumerate(model.layers) if isinstance(layer.mlp, MoeSpec))
    weights = Weights(arena, model.dtype, model.quantisation, Shard(Placement(offload=Offload(0, 1, 1))))
    bank = Bank.of(weights, f"model.layers.{index}", replace(moe, experts=experts), model.hidden_size, in_host=True)
    assert bank
    return bank


@torch.inference_mode()
def _measure(model: ModelSpec, experts: int, weights: int) -> Speeds:
    _sample(model, sizes := Arena(torch.device("meta")), experts)
    bank = _sample(model, arena := Arena(torch.device("cpu"), sizes.taken), experts)
    if not pins_little():  # There the sample would be pinned, and so copied faster than a model's experts will be.
        arena.pin_experts()
    memory = bank.gate_up.values.flatten().view(torch.uint8)  # A copy may not straddle tensors, which are pinned apart.

    def on_cpu(tokens: int) -> float:
        x = torch.zeros(tokens, model.hidden_size, dtype=torch_dtype(model.dtype))
        routing = Routing(torch.arange(experts, dtype=torch.int32).repeat(tokens, 1), torch.ones(tokens, experts))
        job = FusedExperts(x, routing, bank.slot_of, bank.gate_up, bank.down)
        return _seconds(lambda: (job.native if native.available() else job.reference)(job.output())) / experts

    reading, working = on_cpu(1), on_cpu(_MANY_TOKENS)
    piece = torch.empty_like(memory[: 64 * MIB], device="cuda")
    bus = len(piece) / _seconds(lambda: piece.copy_(memory[: len(piece)]))
    arithmetic = _MANY_TOKENS * weights / max(working - reading, working / 4)
    return Speeds(bus, bank.expert_bytes / reading, arithmetic, measured=True)


def _seconds(work: Callable[[], object]) -> float:
    """The least of a few runs."""
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _PATIENCE:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
