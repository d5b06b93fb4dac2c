"""The loop that joins the scheduler to the device, with the host one step ahead."""

from collections.abc import Mapping

import torch

from snugllm.checkpoint.shards import StoredTensor
from snugllm.console import warn
from snugllm.memory.arena import Arena
from snugllm.program.program import Program
from snugllm.runtime.gpu_runner import GpuRunner, check_allowances
from snugllm.runtime.loader import load, load_dummy
from snugllm.runtime.matching import match
from snugllm.runtime.runner import Runner, Wait
from snugllm.schedule.scheduler import Counters, Scheduler
from snugllm.spec.messages import Abort, Job, Update
from snugllm.spec.placement import Shard
from snugllm.spec.plan import Plan
from snugllm.spec.step import Step

__all__ = ["Counters", "Engine"]


class Engine:
    @torch.inference_mode()
    def __init__(self, plan: Plan, stored: Mapping[str, StoredTensor] | None, rank: int = 0) -> None:
        """With nothing `stored`, the weights are random."""
        self.plan = plan
        device = torch.device("cuda", torch.cuda.current_device()) if plan.gpu else torch.device("cpu")
        free_before = torch.cuda.mem_get_info()[0] if plan.gpu else 0
        arena = Arena(device, {**plan.host.items, **plan.devices[rank].items})
        program = Program(plan.model, plan.limits, arena, Shard(plan.placement, rank))
        if plan.gpu and arena.experts and not arena.experts.pin():
            warn("The driver would not pin the experts in host memory, so long prompts will be slower.")
        if stored is None:
            load_dummy(program.weights.parameters)
        else:
            load(match(program.weights.parameters, stored), plan.gpu)
        self.runner = (GpuRunner if plan.gpu else Runner)(program, plan)
        if plan.gpu:
            check_allowances(plan, free_before)
        self.scheduler = Scheduler(plan.limits)
        self._in_flight: tuple[Step, Wait] | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle

    def submit(self, message: Job | Abort) -> None:
        if isinstance(message, Job):
            self.scheduler.add(message)
        else:
            self.scheduler.abort(message.request_id)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Queue the next step, and only then wait for the one before it."""
        previous, step = self._in_flight, self.scheduler.schedule()
        self._in_flight = (step, self.runner.launch(step)) if step else None
        if previous is None:
            return []
        step, wait = previous
        return self.scheduler.complete(step, *wait())

    @torch.inference_mode()
    def reset(self) -> None:
        """Forget all requests and the prefix cache. This is safe after an exception anywhere in `step`."""
        counters = self.scheduler.counters
        self.scheduler = Scheduler(self.plan.limits)
        self.scheduler.counters = counters
        self._in_flight = None
        self.runner.reset()
