"""The loop that joins the scheduler to the device, with the host one step ahead."""

import torch

from snugllm.engine.grammars import Grammars
from snugllm.engine.ranks.membership import LeadingRank
from snugllm.engine.runner.base import Runner, Wait
from snugllm.planner.plan import Plan
from snugllm.scheduler.scheduler import Counters, Scheduler
from snugllm.spec.commands import Run
from snugllm.spec.messages import Abort, Job, Jobs, Order, ResetPrefixCache, Update
from snugllm.spec.step import Step

__all__ = ["Counters", "Engine"]


class Engine:
    def __init__(self, plan: Plan, runner: Runner, ranks: LeadingRank, kind: type[Scheduler] = Scheduler) -> None:
        self.plan, self.runner, self.ranks = plan, runner, ranks
        self.scheduler = kind(plan.limits)
        self.grammars = Grammars()
        self._in_flight: tuple[Step, Wait] | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle

    def submit(self, message: Order) -> None:
        if isinstance(message, Job):
            self.scheduler.add(message)
            self.grammars.add(message)
        elif isinstance(message, Jobs):
            for job in message.unpack():
                self.submit(job)
        elif isinstance(message, Abort):
            self.scheduler.abort(message.request_id)
            self.grammars.drop(message.request_id)
        elif isinstance(message, ResetPrefixCache):
            self.scheduler.pool.forget()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Queue the next step, and only then wait for the one before it."""
        with self.ranks.in_step():
            return self._step()

    @torch.inference_mode()
    def reset(self) -> None:
        """Forget all requests and the prefix cache. This is safe after an exception anywhere in `step`."""
        counters = self.scheduler.counters
        self.scheduler = Scheduler(self.plan.limits)
        self.scheduler.counters = counters
        self._in_flight = None
        self.grammars.clear()
        self.runner.reset()

    def close(self) -> None:
        """Stop the other ranks."""
        try:
            self.runner.close()
        finally:
            self.ranks.close()

    def _step(self) -> list[Update]:
        late = self.grammars.late()
        if (step := self.scheduler.schedule(held=late)) is None:
            if self._in_flight is None:
                self.grammars.linger(late)
            return self._complete()
        self.ranks.tell(Run(step))
        for span in step.spans:
            self.grammars.begin(span.request_id)
        if any(span.steered for span in step.spans):
            return self._steered_step(step)
        wait = self.runner.launch(step)
        updates = self._complete()
        self._in_flight = step, wait
        return updates

    def _complete(self) -> list[Update]:
        previous, self._in_flight = self._in_flight, None
        if previous is None:
            return []
        step, wait = previous
        updates = self.scheduler.complete(step, *wait())
        for update in updates:
            self.grammars.advance(update)
        return updates

    def _steered_step(self, step: Step) -> list[Update]:
        """Masks depend on the last step's tokens, so they are made during this one's forward pass.

        A request whose mask is late loses its turn, and the others go on.
        """
        updates = [] if self.runner.is_busy() else self._complete()  # On the CPU, `start` is the forward pass.
        self.runner.start(step)
        updates += self._complete()
        wanted = {span.request_id for span in step.spans if span.samples and span.sampling.masked}
        masks = self.grammars.collect(wanted, self.runner.is_busy)
        wait = self.runner.sample(step, {request_id: mask.bits for request_id, mask in masks.items()})
        self._in_flight = self.scheduler.withdraw(step, wanted - masks.keys()), wait
        for request_id, mask in masks.items():
            if error := mask.error:
                self.submit(Abort(request_id))
                updates.append(Update(request_id, 0, "error", 0, error=error))
        return updates
