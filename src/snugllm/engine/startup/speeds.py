"""This times the CPU on weights like a model's, and the bus on their bytes."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.spec import ModelSpec
from snugllm.planner.expected import CPU_PROMPT
from snugllm.planner.expert_costs import sample_bank
from snugllm.planner.floors import Demands
from snugllm.planner.plan import Plan
from snugllm.spec.machine import Speeds
from snugllm.spec.sizes import MIB, ceil_div
from snugllm.system.quotas import pins_little
from snugllm.system.timing import repeated_seconds

_SAMPLE = 512 * MIB  # of weights, which is more than a CPU's caches hold
_MOST_EXPERTS = 256
_MULTIPLIED = 2**22  # weights, for a prompt
_COPIED = 64 * MIB
_MANY_TOKENS = 20  # for an expert, which is about where the CPU and the bus cost the same
_REPEATS = 10
_PATIENCE = 0.3  # seconds


@torch.inference_mode()
def measure_speeds(model: ModelSpec, threads: int | None) -> Speeds:
    native.set_threads(threads)
    bank = _pinned_sample(model)
    dtype = torch_dtype(model.dtype)
    reading = min(_times(_all_experts(bank, dtype, tokens=1))) / len(bank)
    working = min(_times(_all_experts(bank, dtype, tokens=_MANY_TOKENS))) / len(bank)

    # A copy may not straddle tensors, which are pinned apart.
    source = bank.tensors[0].flatten().view(torch.uint8)[:_COPIED]
    target = torch.empty_like(source, device="cuda")
    bus = len(source) / min(_times(lambda: target.copy_(source)))
    ram = bank.expert_bytes / reading
    return Speeds(
        bus=bus,
        ram=ram,
        beside_bus=max(0, _rate_with_bus(bank, dtype, source, target, share=bus / ram) - ram),
        arithmetic=_MANY_TOKENS * bank.expert_weights / max(working - reading, working / 4),
        measured=True,
    )


@torch.inference_mode()
def measure_cpu(plan: Plan, threads: int | None) -> Speeds:
    """Time a model that runs on the CPU alone, on matrices like those that it reads and multiplies most."""
    native.set_threads(threads)
    demands = Demands.of(plan)
    dtype = torch_dtype(plan.model.dtype)
    matmuls = demands.main_matmuls(CPU_PROMPT)
    layout = max(matmuls, key=lambda each: each.share).layout
    sample = min(_SAMPLE, plan.device.items["weights"])  # A smaller model stays in the caches.
    quantised = sum(uses * _bytes_of(each, dtype) for each, uses, _ in demands.matrices if each.codec.needs_decoding)
    reads = Counter({Layout("plain", layout.rows, layout.columns): plan.reads.device - round(quantised)})
    reads[layout] += round(quantised)
    reading = sum(size / _reading_speed(each, dtype, sample) for each, size in reads.items() if size)
    return Speeds(
        bus=math.inf,
        ram=plan.reads.device / reading,
        arithmetic=1 / sum(each.share / _multiplying_speed(each.layout, dtype, each.tokens) for each in matmuls),
        measured=True,
    )


def _reading_speed(layout: Layout, dtype: torch.dtype, sample: int) -> float:
    """Return the bytes a second at which one token goes through about `sample` bytes of such matrices."""
    tall = _zeros(layout, dtype, copies=ceil_div(sample, _bytes_of(layout, dtype)))
    return tall.nbytes / _matmul_seconds(tall, dtype, tokens=1)


def _multiplying_speed(layout: Layout, dtype: torch.dtype, tokens: int) -> float:
    """Return the multiply-adds a second of this many tokens with such matrices."""
    some = _zeros(layout, dtype, copies=ceil_div(_MULTIPLIED, layout.rows * layout.columns))
    return tokens * some.layout.rows * layout.columns / _matmul_seconds(some, dtype, tokens)


def _bytes_of(layout: Layout, dtype: torch.dtype) -> int:
    return sum(math.prod(each.shape) * (each.dtype or dtype).itemsize for each in layout.tensors.values())


def _zeros(layout: Layout, dtype: torch.dtype, *, copies: int) -> Matrix:
    """Return that many such matrices, one below the other."""
    layout = replace(layout, rows=copies * layout.rows)
    return Matrix(layout, *(torch.zeros(each.shape, dtype=each.dtype or dtype) for each in layout.tensors.values()))


def _matmul_seconds(matrix: Matrix, dtype: torch.dtype, tokens: int) -> float:
    job = Linear(torch.zeros(tokens, matrix.layout.columns, dtype=dtype), matrix)
    compute = _on_cpu(job)
    out = job.output()
    return statistics.median(_times(lambda: compute(out)))


def _rate_with_bus(bank: Bank, dtype: torch.dtype, source: Tensor, target: Tensor, share: float) -> float:
    """Return the bytes a second that the CPU and the bus read together, if the bus has this `share` of the CPU's."""
    compute = _all_experts(bank, dtype, tokens=1)
    copies = ceil_div(round(share * bank.routed_bytes), len(source))

    def both() -> None:
        for _ in range(copies):
            target.copy_(source, non_blocking=True)
        compute()
        torch.cuda.synchronize()

    return (bank.routed_bytes + copies * len(source)) / min(_times(both))


def _pinned_sample(model: ModelSpec) -> Bank:
    """Return experts whose weights are zeros."""
    one = sample_bank(model, Arena(torch.device("meta")), experts=1)
    experts = min(ceil_div(_SAMPLE, one.expert_bytes), _MOST_EXPERTS)
    sizes = Arena(torch.device("meta"))
    sample_bank(model, sizes, experts)
    arena = Arena(torch.device("cpu"), budget=sizes.taken)
    bank = sample_bank(model, arena, experts)
    if not pins_little():  # There the sample would be pinned, and so copied faster than a model's experts will be.
        arena.pin("experts")
    return bank


def _all_experts(bank: Bank, dtype: torch.dtype, tokens: int) -> Callable[[], None]:
    """Return a step in which every token chooses every expert."""
    experts = len(bank)
    routing = Routing(torch.arange(experts, dtype=torch.int32).repeat(tokens, 1), torch.ones(tokens, experts))
    x = torch.zeros(tokens, bank.gate_up.layout.columns, dtype=dtype)
    job = FusedExperts(x, routing, bank.slot_of, bank.gate_up, bank.down, activation=bank.activation)
    compute = _on_cpu(job)
    return lambda: compute(job.output())


def _on_cpu(job: Linear | FusedExperts) -> Callable[[Tensor], None]:
    return job.native if native.available() and job.suits_native else job.reference


def _times(work: Callable[[], object]) -> list[float]:
    return repeated_seconds(work, patience=_PATIENCE, most=_REPEATS)
