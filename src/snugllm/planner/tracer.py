"""These stand in for the engine in a trace. They choose backends and take notes, and compute nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from snugllm.kernels.backend import Backend, Chosen, Phase, Target
from snugllm.kernels.launch import Launch
from snugllm.kernels.operation import Operation, Out
from snugllm.planner.plan import PlannedBackend
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.machine import Gpu


class Tracer:
    """A tracer is a `Run` for meta tensors."""

    def __init__(self, target: Target, *, keep_launches: bool) -> None:
        self.backends: dict[str, PlannedBackend] = {}
        self.launcher = LaunchRecorder(target.gpu, keep=keep_launches)
        self._target = target

    def __call__(self, operation: Operation[Out]) -> Out:
        backend = self.choose(operation.case, operation.backends, operation)
        out = operation.output()
        scratch = backend.scratch(operation, self._target)
        if scratch is None:
            backend.run(operation, out, self.launcher)
        else:
            torch.empty(scratch, dtype=torch.uint8, device="meta")
        return out

    def choose(self, case: str, backends: Sequence[Chosen], work: Any, /) -> Chosen:
        """Return the first backend that accepts the work, and note why the others were passed over."""
        accepting = [backend for backend in backends if not backend.refusal(work, self._target)]
        if not accepting:
            raise DoesNotFitError(f"No backend covers {case} on this machine.")
        chosen = accepting[0]
        if case not in self.backends:
            others = [backend for backend in backends if backend is not chosen]
            self.backends[case] = PlannedBackend(
                name=chosen.name,
                passed_over=tuple((other.name, self._why_not(other, chosen, work)) for other in others),
                phase=work if isinstance(work, Phase) else None,
            )
        assert self.backends[case].name == chosen.name, f"{case} leaves out something that backends depend on"
        return chosen

    def _why_not(self, other: Backend, chosen: Backend, work: Any) -> str:
        refusal = other.refusal(work, self._target)
        if refusal:
            return refusal
        if chosen.name == self._target.attention_backend:
            return f"--attention-backend is {chosen.name}"
        return "it is slower"


class LaunchRecorder:
    def __init__(self, gpu: Gpu | None, *, keep: bool) -> None:
        self.launches: dict[str, Launch] = {}
        self._gpu = gpu
        self._keep = keep  # A launch holds its tensors, which would count towards a peak.

    @property
    def gpu(self) -> Gpu:
        assert self._gpu, "Nothing is launched on the CPU"
        return self._gpu

    def __call__(self, launch: Launch) -> None:
        if self._keep:
            self.launches.setdefault(launch.key, launch)
