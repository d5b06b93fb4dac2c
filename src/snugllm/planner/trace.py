"""Running the real program on meta tensors, to learn its operations, launches and allocations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from snugllm.kernels.launch import Launch
from snugllm.kernels.operation import Operation, Out
from snugllm.kernels.sample import SampleWork
from snugllm.layers.mlp import Moe
from snugllm.memory.arena import Arena
from snugllm.planner.peak import PeakMemory
from snugllm.planner.shapes import covering_shapes, largest_shapes
from snugllm.program.program import Program
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.machine import Gpu
from snugllm.spec.model import ModelSpec
from snugllm.spec.plan import Limits, PlannedBackend

_META = torch.device("meta")


@dataclass(frozen=True)
class Footprints:
    """Sizes are in bytes."""

    lasting: Mapping[str, int]  # by ledger line
    step_peak: int
    decode_peak: int  # of the forward pass that the largest graph holds
    loading: int  # what the loader holds at once
    weight_formats: tuple[str, ...]
    read_per_token: int  # of the weights


class Tracer:
    """A `Run` that gives each case its fastest backend, and computes nothing."""

    def __init__(self, gpu: Gpu | None, *, keep_launches: bool) -> None:
        self.backends: dict[str, PlannedBackend] = {}
        self.launcher = _LaunchRecorder(gpu, keep_launches)
        self._gpu = gpu

    def __call__(self, operation: Operation[Out]) -> Out:
        covering = [backend for backend in operation.backends if backend.covers(operation, self._gpu)]
        if not covering:
            raise DoesNotFitError(f"No backend covers {operation.case} on this machine.")
        backend = covering[0]
        if (case := operation.case) not in self.backends:
            others = tuple(
                (other.name, "it is slower" if other in covering else f"it takes only {other.domain}")
                for other in operation.backends
                if other is not backend
            )
            self.backends[case] = PlannedBackend(backend.name, others)
        assert self.backends[case].name == backend.name, f"{case} leaves out something that backends depend on"
        out = operation.output()
        if backend.scratch:
            torch.empty(backend.scratch(operation), dtype=torch.uint8, device=_META)
        else:
            backend.run(operation, out, self.launcher)
        return out


class _LaunchRecorder:
    def __init__(self, gpu: Gpu | None, keep: bool) -> None:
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


def trace_memory(model: ModelSpec, limits: Limits, gpu: Gpu | None) -> Footprints:
    """Allocations do not depend on tiles, so this compiles nothing."""
    arena = Arena(_META)
    program = Program(model, limits, arena)
    tracer = Tracer(gpu, keep_launches=False)
    decodes, *others = largest_shapes(limits.max_num_batched_tokens, limits)
    with PeakMemory() as decode:
        program.forward(tracer, decodes)
    with PeakMemory() as step:
        for shape in others:
            program.forward(tracer, shape)
        program.sample(tracer, limits.max_num_seqs, SampleWork())
    loading = max(parameter.scratch for parameter in program.weights.parameters)
    formats = tuple(program.weights.format_names)
    return Footprints(
        dict(arena.taken), max(step.peak, decode.peak), decode.peak, loading, formats, _read_per_token(model, program)
    )


def _read_per_token(model: ModelSpec, program: Program) -> int:
    """All the weights, less the experts that a token does not choose and the embeddings of other tokens."""
    unread = 0 if model.tied_embeddings else program.decoder.embedding.nbytes
    for layer in program.decoder.layers:
        if isinstance(moe := layer.mlp, Moe):
            idle = moe.spec.experts - moe.spec.router.top_k
            unread += idle * (moe.experts.gate_up[0].nbytes + moe.experts.down[0].nbytes)
    return sum(parameter.tensor.nbytes for parameter in program.weights.parameters) - unread


def trace_launches(
    model: ModelSpec, limits: Limits, gpu: Gpu | None, budget: Mapping[str, int]
) -> tuple[dict[str, PlannedBackend], dict[str, Launch]]:
    """Each case's backend and each distinct launch, with tensors laid out just as the runtime's will be."""
    program = Program(model, limits, Arena(_META, budget))
    tracer = Tracer(gpu, keep_launches=True)
    for shape in covering_shapes(limits):
        program.forward(tracer, shape)
        program.sample(tracer, shape.spans, SampleWork())
    return tracer.backends, tracer.launcher.launches
