"""The dispatcher runs each operation on the backend that the plan names."""

from collections.abc import Sequence
from typing import Any

from snugllm.engine.runner.launcher import PlannedLauncher
from snugllm.kernels.backend import Chosen
from snugllm.kernels.collective import Group
from snugllm.kernels.operation import Operation, Out
from snugllm.model.builder import Builder
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.errors import OffPlanError
from snugllm.spec.placement import Shard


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
