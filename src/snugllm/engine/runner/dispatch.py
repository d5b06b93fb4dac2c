"""Running each operation on the backend, and each launch with the tile, that the plan names."""

from typing import Any

from snugllm.kernels.collective import Group, SumOverRanks
from snugllm.kernels.launch import Launch
from snugllm.kernels.operation import Operation, Out
from snugllm.planner.plan import Plan
from snugllm.spec.errors import OffPlanError
from snugllm.spec.machine import Gpu


class PlannedLauncher:
    def __init__(self, plan: Plan, rank: int = 0) -> None:
        self._gpu = plan.gpu
        self.binaries: dict[str, Any] = {}  # by launch key
        self._planned = {key: launch for key, launch in plan.launches.items() if key in plan.rank_launches[rank]}

    @property
    def gpu(self) -> Gpu:
        assert self._gpu, "Nothing is launched on the CPU"
        return self._gpu

    def __call__(self, launch: Launch) -> None:
        key = launch.key
        if (planned := self._planned.get(key)) is None:
            raise OffPlanError(f"The launch {key} was not planned")
        binary = launch.start(planned.tile)
        if binary is not self.binaries.setdefault(key, binary):
            raise OffPlanError(f"The launch {key} was compiled a second time")

    def require_all_loaded(self) -> None:
        """After warm-up, each launch of this rank has run, and took the shared memory that the planner saw."""
        for key, planned in self._planned.items():
            if key not in self.binaries:
                raise OffPlanError(f"Warm-up did not reach the launch {key}")
            if (shared := self.binaries[key].metadata.shared) != planned.shared_memory:
                raise OffPlanError(f"{key} takes {shared} bytes of shared memory, not {planned.shared_memory}")


class Dispatcher:
    def __init__(self, plan: Plan, rank: int = 0, group: Group | None = None) -> None:
        self.launcher = PlannedLauncher(plan, rank)
        self._group = group
        self._backends = {case: backend.name for case, backend in plan.backends.items()}

    def __call__(self, operation: Operation[Out]) -> Out:
        if self._group and isinstance(operation, SumOverRanks):
            operation.group = self._group
        for backend in operation.backends:
            if backend.name == self._backends.get(operation.case):
                out = operation.output()
                backend.run(operation, out, self.launcher)
                return out
        raise OffPlanError(f"The operation {operation.case} was not planned")
