"""Running the real program on meta tensors, to learn its operations, launches and allocations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch

from snugllm.kernels import native
from snugllm.kernels.backend import Target
from snugllm.kernels.launch import Launch
from snugllm.kernels.operation import Operation, Out
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.weights.sources import READERS
from snugllm.planner.peak import PeakMemory
from snugllm.planner.plan import PlannedBackend, Reads
from snugllm.planner.shapes import covering_shapes, largest_shapes, peak_sizes
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.model import ModelSpec
from snugllm.spec.placement import UNSHARDED, Shard
from snugllm.spec.step import StepShape

_META = torch.device("meta")


@dataclass(frozen=True)
class Footprints:
    """One rank's, in bytes."""

    lasting: Mapping[str, int]  # by ledger line
    step_peak: int
    largest_tensor: int  # of a forward pass
    graph_peak: int  # of the forward passes that the largest graphs hold
    loading: int  # what the loader holds at once
    weight_formats: tuple[str, ...]
    reads: Reads
    slot_bytes: int  # of one expert in every layer
    libraries: int  # how many its attention loads


class Tracer:
    """A `Run` that gives each case its fastest backend, and computes nothing."""

    def __init__(self, gpu: Gpu | None, *, keep_launches: bool) -> None:
        self.backends: dict[str, PlannedBackend] = {}
        self.launcher = LaunchRecorder(gpu, keep=keep_launches)
        self._target = Target(gpu, native.available(), torch.get_num_threads())

    def __call__(self, operation: Operation[Out]) -> Out:
        covering = [backend for backend in operation.backends if not backend.refusal(operation, self._target)]
        if not covering:
            raise DoesNotFitError(f"No backend covers {operation.case} on this machine.")
        backend = covering[0]
        if (case := operation.case) not in self.backends:
            others = tuple(
                (other.name, other.refusal(operation, self._target) or "it is slower")
                for other in operation.backends
                if other is not backend
            )
            self.backends[case] = PlannedBackend(backend.name, others)
        assert self.backends[case].name == backend.name, f"{case} leaves out something that backends depend on"
        out = operation.output()
        if (scratch := backend.scratch(operation, self._target)) is not None:
            torch.empty(scratch, dtype=torch.uint8, device=_META)
        else:
            backend.run(operation, out, self.launcher)
        return out


class LaunchRecorder:
    def __init__(self, gpu: Gpu | None, *, keep: bool) -> None:
        self._gpu = gpu
        self.launches: dict[str, Launch] = {}
        self._keep = keep  # A launch holds its tensors, which would count towards a peak.

    @property
    def gpu(self) -> Gpu:
        assert self._gpu, "Nothing is launched on the CPU"
        return self._gpu

    def __call__(self, launch: Launch) -> None:
        if self._keep:
            self.launches.setdefault(launch.key, launch)


@lru_cache(maxsize=256)
def trace_memory(
    model: ModelSpec, limits: Limits, gpu: Gpu | None, shard: Shard = UNSHARDED, mixed: tuple[StepShape, ...] = ()
) -> Footprints:
    """Allocations do not depend on tiles, so this compiles nothing. `mixed` has the largest such graph, if any."""
    arena = Arena(_META)
    program, tracer = _abridged(Program(model, limits, arena, shard)), Tracer(gpu, keep_launches=False)
    decodes = StepShape.decoding(limits.max_num_seqs)
    sizes = peak_sizes(limits, shard.placement.offload, model.libraries)
    with PeakMemory() as graph:
        for shape in (decodes, *mixed):
            program.forward(tracer, shape)
    with PeakMemory() as step:
        for shape in (shape for tokens in sizes for shape in largest_shapes(tokens, limits) if shape.prefills):
            program.forward(tracer, shape)
        largest_tensor = max(step.largest, graph.largest)  # Sampling declares its many tensors as one.
        program.score(tracer, program.sample(tracer, decodes.spans, SampleWork()))
    banks = [moe.resident or moe.hosted for moe in program.decoder.mixtures]
    return Footprints(
        lasting=dict(arena.taken),
        step_peak=max(step.peak, graph.peak),
        largest_tensor=largest_tensor,
        graph_peak=graph.peak,
        loading=READERS * max(parameter.scratch for parameter in program.weights.parameters),
        weight_formats=tuple(program.weights.format_names),
        reads=_reads(model, program),
        slot_bytes=sum(bank.expert_bytes for bank in banks if bank),
        libraries=len({kernel.library for kernel in program.libraries.kernels}),
    )


def trace_launches(
    model: ModelSpec, limits: Limits, gpu: Gpu | None, shards: Iterable[Shard] = (UNSHARDED,)
) -> tuple[dict[str, PlannedBackend], dict[str, Launch]]:
    """Each case's backend and each distinct launch, with tensors laid out just as the runtime's will be."""
    tracer = Tracer(gpu, keep_launches=True)
    for shard in shards:
        arena = Arena(_META, trace_memory(model, limits, gpu, shard).lasting)
        program = _abridged(Program(model, limits, arena, shard))
        for shape in covering_shapes(limits, shard.placement.offload, model.libraries):
            program.forward(tracer, shape)
            program.score(tracer, program.sample(tracer, shape.spans, SampleWork()))
    return tracer.backends, tracer.launcher.launches


def _abridged(program: Program) -> Program:
    """One layer of each kind, and one piece of its streamed experts, does all that the others would."""
    program.decoder.layers = list({layer.kind: layer for layer in program.decoder.layers}.values())
    if program.host and (streamer := program.host.streamer):
        streamer.turns = {bank: turns[:1] for bank, turns in streamer.turns.items()}
    return program


def _reads(model: ModelSpec, program: Program) -> Reads:
    """All the weights, less the experts that a token does not choose and the embeddings of other tokens."""
    chosen = model.moe.chosen if model.moe else 0
    resident = program.decoder.resident_bytes
    hosted = sum(len(moe.hosted) * moe.hosted.expert_bytes for moe in program.decoder.mixtures if moe.hosted)
    dense = sum(parameter.tensor.nbytes for parameter in program.weights.parameters) - resident - hosted
    unread = 0 if model.tied_embeddings else program.decoder.vocabulary.table.nbytes
    return Reads(round(dense - unread + chosen * resident), round(chosen * hosted))
