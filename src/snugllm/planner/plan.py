"""The planner's decisions, which the runtime obeys."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from snugllm.kernels.launch import Tile
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.graphs import Graphs
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu, Speeds
from snugllm.spec.model import ModelSpec
from snugllm.spec.placement import Placement
from snugllm.spec.step import StepShape
from snugllm.spec.version import __version__


@dataclass(frozen=True)
class Ledger:
    """Everything that Snug will hold in one memory, in bytes."""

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
    """Bytes of weights that one token reads from each memory, if routing is even."""

    device: int
    host: int


@dataclass(frozen=True)
class PlannedLaunch:
    """A Triton launch, with the tile that the compiler showed to fit."""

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
    passed_over: tuple[tuple[str, str], ...]  # the others, and why not


@dataclass(frozen=True)
class Problem:
    message: str
    fix: str


@dataclass(frozen=True)
class Plan:
    name: str
    model: ModelSpec
    gpu: Gpu | None
    role: str
    limits: Limits
    placement: Placement
    devices: tuple[Ledger, ...]  # each rank's GPU memory, or RAM when the model runs on the CPU
    host: Ledger  # the fullest node's
    triton_version: str
    weight_formats: tuple[str, ...]
    reads: Reads
    budgets: tuple[Mapping[str, int], ...]  # the bytes that each rank's arena holds, by line
    speeds: Speeds | None = None  # if experts are in host memory
    shapes: tuple[StepShape, ...] = ()  # running these reaches every launch
    graphs: Graphs = field(default_factory=Graphs)
    attention: Mapping[str, PlannedBackend] = field(default_factory=dict)  # by phase, on a GPU
    backends: Mapping[str, PlannedBackend] = field(default_factory=dict)  # by operation
    launches: Mapping[str, PlannedLaunch] = field(default_factory=dict)  # by `Launch.key`
    rank_launches: tuple[frozenset[str], ...] = ()  # the keys of those that each rank makes
    kernels_checked: bool = False
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()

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
    def decode_ceiling(self) -> float | None:
        """Tokens a second for one request, if reading its weights took all the time."""
        if self.gpu is None or self.gpu.bandwidth is None:
            return None
        return 1 / max(self.reads.device / self.gpu.bandwidth, self.reads.host / self.speeds.ram if self.speeds else 0)

    @property
    def gpu_experts(self) -> int | None:
        """Of each layer, if it has any and there is a GPU."""
        if self.gpu is None or (moe := self.model.moe) is None:
            return None
        return self.placement.offload.gpu_experts if self.placement.offload else moe.experts

    @property
    def reasons(self) -> list[str]:
        """Each problem, and then each fix, once."""
        return [*(each.message for each in self.problems), *dict.fromkeys(each.fix for each in self.problems)]

    def require_fit(self) -> None:
        if self.problems:
            reasons = "".join(f"\n  {reason}" for reason in self.reasons)
            raise DoesNotFitError(f"{self.name} does not fit this machine.{reasons}")

    def hashes(self) -> dict[str, bytes]:
        """Of each part that ranks must agree on. A model may be in another folder on each node."""
        parts = {"version": __version__, **vars(self), "name": None, "warnings": None}
        encoder = msgspec.msgpack.Encoder(enc_hook=lambda other: getattr(other, "pattern", repr(other)), order="sorted")
        return {name: hashlib.sha256(encoder.encode(part)).digest() for name, part in parts.items()}

    def to_json(self) -> dict[str, Any]:
        """What `snug plan --json` prints."""
        triton_launches = [{"backend": "triton", **vars(launch)} for launch in self.launches.values()]
        library_calls = [
            {"kernel": operation, "backend": backend.name, "shared_memory": None}
            for operation, backend in self.backends.items()
            if backend.name != "triton"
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
            "role": self.role,
            "tensor_parallel_size": self.placement.ranks,
            "nnodes": self.placement.nodes,
            "ranks_per_gpu": self.placement.ranks_per_gpu,
            "expert_parallel": self.placement.whole_experts,
            "gpu_experts": self.gpu_experts,
            "stream_threshold": self.placement.offload and self.placement.offload.stream_threshold,
            "speeds": vars(self.speeds) if self.speeds else None,
            "decode_ceiling": self.decode_ceiling,
            "graph_sizes": list(self.graphs.sizes),
            "prefill_graph_sizes": [shape.tokens for shape in self.graphs.mixed],
            "attention": {phase: backend.name for phase, backend in self.attention.items()},
            "kernels_checked": self.kernels_checked,
            "launches": triton_launches + library_calls,
            "memory": {"device": vars(self.device), "host": vars(self.host)},
            "ranks": [vars(ledger) for ledger in self.devices],
        }
