"""A plan holds the planner's decisions, which the engine obeys."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from snugllm.kernels.backend import TRITON, Phase, Target
from snugllm.kernels.launch import Tile
from snugllm.model.spec import ModelSpec
from snugllm.planner.buckets import Buckets
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu, Speeds
from snugllm.spec.placement import Placement
from snugllm.spec.step import PAGE_SIZE
from snugllm.spec.version import __version__


@dataclass(frozen=True)
class Ledger:
    """A ledger lists everything that Snug will hold in one memory, in bytes."""

    capacity: int
    items: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.items.values())

    @property
    def spare(self) -> int:
        return self.capacity - self.total


def fullest(ledgers: Iterable[Ledger]) -> Ledger:
    return max(ledgers, key=lambda ledger: ledger.total)


class Reads(NamedTuple):
    """One token reads these bytes of weights from each memory, if routing is even."""

    device: int
    host: int
    states: int = 0  # Its request's recurrent states are read and written too, on the device.


@dataclass(frozen=True)
class PlannedLaunch:
    """This is a Triton launch, with the tile that the compiler showed to fit."""

    kernel: str
    size_class: str
    sizes: str  # the model's, which tell one launch of a kernel from another
    tile: Tile
    shared_memory: int
    spills: int  # bytes a thread that did not fit in registers
    passed_over: tuple[tuple[Tile, str], ...]  # better tiles, and why each lost
    tuned: bool = False  # whether `snug tune` found the tile


@dataclass(frozen=True)
class PlannedBackend:
    name: str
    passed_over: tuple[tuple[str, str], ...]  # the others, and why each lost
    phase: Phase | None = None  # if it was chosen for a phase of attention, and not for an operation


@dataclass(frozen=True)
class Problem:
    message: str
    fix: str


@dataclass(frozen=True)
class Plan:
    name: str
    model: ModelSpec
    target: Target
    role: str
    limits: Limits
    placement: Placement
    devices: tuple[Ledger, ...]  # each rank's GPU memory, or RAM when the model runs on the CPU
    host: Ledger  # the fullest node's
    budgets: tuple[Mapping[str, int], ...]  # the bytes that each rank's arena holds, by line
    triton_version: str
    weight_formats: tuple[str, ...]
    reads: Reads
    speeds: Speeds | None  # if experts are in host memory
    buckets: Buckets
    backends: Mapping[str, PlannedBackend]  # by case. Until kernels are checked, it has only those of attention.
    launches: Mapping[str, PlannedLaunch] = field(default_factory=dict)  # by `Launch.key`
    rank_launches: tuple[frozenset[str], ...] = ()  # the keys of those that each rank makes
    kernels_checked: bool = False
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def gpu(self) -> Gpu | None:
        return self.target.gpu

    @property
    def device(self) -> Ledger:
        return fullest(self.devices)

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def servable(self) -> bool:
        return self.gpu is None or self.gpu.has_triton

    @property
    def attention(self) -> dict[str, PlannedBackend]:
        """On a GPU, this has a backend for decode and one for prefill: a library, if any block has one."""
        by_phase: dict[str, PlannedBackend] = {}
        for phase in (Phase.DECODE, Phase.PREFILL):
            chosen = [backend for backend in self.backends.values() if backend.phase is phase]
            if chosen:
                by_phase[phase.value] = min(chosen, key=lambda backend: backend.name == TRITON.name)
        return by_phase

    @property
    def caches_experts(self) -> bool:
        """RAM has the GPU's experts too, and the bus takes some of each step's misses."""
        return bool(self.placement.offload and self.placement.offload.caches_experts)

    @property
    def host_bandwidth(self) -> float:
        """A decode can read this many bytes a second of the experts in RAM."""
        assert self.speeds
        return self.speeds.ram + (self.speeds.beside_bus if self.caches_experts else 0)

    @property
    def decode_ceiling(self) -> float | None:
        """One request would get this many tokens a second, if moving weights and states took all the time."""
        if self.gpu is None or self.gpu.bandwidth is None:
            return None
        on_device = (self.reads.device + self.reads.states) / self.gpu.bandwidth
        in_host = self.reads.host / self.host_bandwidth if self.speeds else 0
        return 1 / max(on_device, in_host)

    @property
    def gpu_experts(self) -> int | None:
        """This many of each layer's routed experts are on the GPU, if there are both."""
        moe = self.model.moe
        if self.gpu is None or moe is None:
            return None
        return self.placement.offload.gpu_experts if self.placement.offload else moe.experts

    @property
    def reasons(self) -> list[str]:
        """These are the problems, and then each of their fixes once."""
        fixes = dict.fromkeys(problem.fix for problem in self.problems)
        return [problem.message for problem in self.problems] + list(fixes)

    def require_fit(self) -> None:
        if self.problems:
            reasons = "".join(f"\n  {reason}" for reason in self.reasons)
            raise DoesNotFitError(f"{self.name} does not fit this machine.{reasons}")

    def hashes(self) -> dict[str, bytes]:
        """Return a hash of each part that ranks must agree on. A model may be in another folder on each node."""
        parts = {"version": __version__, **vars(self), "name": None, "warnings": None}
        encoder = msgspec.msgpack.Encoder(enc_hook=lambda other: getattr(other, "pattern", repr(other)), order="sorted")
        return {name: hashlib.sha256(encoder.encode(part)).digest() for name, part in parts.items()}

    def to_json(self) -> dict[str, Any]:
        """Return what `snug plan --json` prints."""
        offload = self.placement.offload
        drafter = self.model.drafter
        graphed = [bucket for bucket in self.buckets.graphed if self.fits and not bucket.drafts]
        triton_launches = [{"backend": TRITON.name, **vars(launch)} for launch in self.launches.values()]
        library_calls = [
            {"kernel": case, "backend": backend.name, "shared_memory": None}
            for case, backend in self.backends.items()
            if backend.name != TRITON.name and backend.phase is None
        ]
        return {
            "model": self.name,
            "fits": self.fits,
            "servable": self.servable,
            "triton_version": self.triton_version,
            "problems": [vars(problem) for problem in self.problems],
            "warnings": list(self.warnings),
            "gpu": vars(self.gpu) if self.gpu else None,
            "dtype": self.model.dtype,
            "kv_cache_dtype": self.model.cache_dtype,
            "weight_formats": list(self.weight_formats),
            "max_model_len": self.limits.max_model_len,
            "max_num_seqs": self.limits.max_num_seqs,
            "max_num_batched_tokens": self.limits.max_num_batched_tokens,
            "kv_cache_tokens": self.limits.kv_cache_tokens,
            "max_snapshots": self.limits.snapshots if self.limits.has_states else None,
            "host_cache_tokens": self.limits.ram_pages * PAGE_SIZE,
            "drafter": {"method": drafter.method, "num_speculative_tokens": self.limits.drafts} if drafter else None,
            "role": self.role,
            "tensor_parallel_size": self.placement.ranks,
            "nnodes": self.placement.nodes,
            "ranks_per_gpu": self.placement.ranks_per_gpu,
            "expert_parallel": self.placement.whole_experts,
            "gpu_experts": self.gpu_experts,
            "caches_experts": self.caches_experts,
            "stream_threshold": offload.stream_threshold if offload else None,
            "speeds": vars(self.speeds) if self.speeds else None,
            "decode_ceiling": self.decode_ceiling,
            "graph_sizes": [bucket.tokens for bucket in graphed if not bucket.has_prompts],
            "prefill_graph_sizes": [bucket.tokens for bucket in graphed if bucket.has_prompts],
            "attention": {phase: backend.name for phase, backend in self.attention.items()},
            "kernels_checked": self.kernels_checked,
            "launches": triton_launches + library_calls,
            "memory": {"device": vars(self.device), "host": vars(self.host)},
            "ranks": [vars(ledger) for ledger in self.devices],
        }
