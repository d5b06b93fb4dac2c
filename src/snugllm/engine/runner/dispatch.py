"""The dispatcher runs each operation on the backend, and each launch with the tile, that the plan names."""

from collections.abc import Sequence
from typing import Any

from snugllm.kernels.backend import Chosen
from snugllm.kernels.collective import Group
from snugllm.kernels.launch import Launch
from snugllm.kernels.operation import Operation, Out
from snugllm.model.builder import Builder
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.errors import OffPlanError
from snugllm.spec.machine import Gpu
from snugllm.spec.placement import Shard


class PlannedLauncher:
    def __init__(self, plan: Plan, rank: int = 0) -> None:
        self.binaries: dict[str, Any] = {}  # by launch key
        self._gpu = plan.gpu
        self._planned = {key: launch for key, launch in plan.launches.items() if key in plan.rank_launches[rank]}

    @property
    def gpu(self) -> Gpu:
        assert self._gpu, "Nothing is launched on the CPU"
        return self._gpu

    def __call__(self, launch: Launch) -> None:
        key = launch.key
        if key not in self._planned:
            raise OffPlanError(f"The launch {key} was not planned")
        binary = launch.start(self._planned[key].tile)
        if binary is not self.binaries.setdefault(key, binary):
            raise OffPlanError(f"The launch {key} was compiled a second time")

    def require_all_loaded(self) -> None:
        """After warm-up, each launch of this rank has run, and took the shared memory that the planner saw."""
        for key, planned in self._planned.items():
            if key not in self.binaries:
                raise OffPlanError(f"Warm-up did not reach the launch {key}")
            shared = self.binaries[key].metadata.shared
            if shared != planned.shared_memory:
                raise OffPlanError(f"{key} takes {shared} bytes of shared memory, not {planned.shared_memory}")


class Dispatcher:
    """A dispatcher is the `Run` that obeys a plan."""

    def __init__(self, plan: Plan, rank: int = 0) -> None:
        self.launcher = PlannedLauncher(plan, rank)
        self._names = {case: backend.name for case, backend in plan.backends.items()}

    def __call__(self, operation: Operation[Out]) -> Out:
        backend = self.choose(operation.case, operation.backends, operation)
        out = operation.output()
        backend.run(operation, out, self.launcher)
        return out

    def choose(self, case: str, backends: Sequence[Chosen], work: Any, /) -> Chosen:
        name = self._names.get(case)
        for backend in backends:
            if backend.name == name:
                return backend
        raise OffPlanError(f"The operation {case} was not planned")


def planned_program(plan: Plan, arena: Arena, rank: int, group: Group | None = None) -> Program:
    """Build one rank's program, with the backends that the plan names. Its weights and libraries are not loaded."""
    shard = Shard(plan.placement, rank)
    return Program(Builder(plan.model, plan.limits, arena, shard, plan.gpu, Dispatcher(plan, rank).choose), group)
