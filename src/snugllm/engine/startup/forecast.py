"""A forecast is a plan with its expected speed. On the machine at hand, the CPU is timed for it."""

from dataclasses import replace
from typing import NamedTuple

from snugllm.engine.startup.planning import plan_memory_with_speeds
from snugllm.engine.startup.speeds import measure_cpu
from snugllm.planner.deployment import Deployment
from snugllm.planner.expected import Speed, expected_speed
from snugllm.planner.plan import Plan


class Forecast(NamedTuple):
    deployment: Deployment  # Its machine has any speeds that were measured.
    plan: Plan
    speed: Speed | None

    @classmethod
    def of_plan(cls, plan: Plan, deployment: Deployment) -> "Forecast":
        """The plan must be this deployment's."""
        machine = deployment.machine
        if plan.fits and not (machine.gpu or machine.described or machine.speeds):
            machine = replace(machine, speeds=measure_cpu(plan, deployment.options.cpu_threads))
        deployment = replace(deployment, machine=machine)
        return cls(deployment, plan, expected_speed(plan, deployment.speeds))

    @classmethod
    def of_memory(cls, name: str, deployment: Deployment) -> "Forecast":
        """Plan only memory, which needs no compiler."""
        plan, machine = plan_memory_with_speeds(name, deployment.published, deployment.machine, deployment.options)
        return cls.of_plan(plan, replace(deployment, machine=machine))
