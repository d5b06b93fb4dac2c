"""The engine's loop joins the scheduler to the device, with the host one step ahead."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from snugllm.engine.grammars.masks import Grammars
from snugllm.engine.ranks.membership import LeadingRank
from snugllm.engine.restrictions.masks import NO_TOKEN_LEFT, RestrictedAnswers
from snugllm.engine.runner.base import Runner, Wait
from snugllm.scheduler.scheduler import Counters, Scheduler
from snugllm.spec.commands import RunStep
from snugllm.spec.handover import Leased, Pull, Release, Settle
from snugllm.spec.messages import Abort, Job, Jobs, Order, ResetPrefixCache, Update
from snugllm.spec.step import Step

__all__ = ["Counters", "Engine"]


class _InFlight(NamedTuple):
    step: Step
    wait: Wait


class Engine:
    """One loop serves every role. Only a prefill or decode node has leases or pulls, which go to `hand_over`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        ranks: LeadingRank,
        grammars: Grammars,
        hand_over: Callable[[Leased | Pull], None] | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.ranks = ranks
        self.grammars = grammars
        self._restricted = RestrictedAnswers(lambda: grammars.tokenizer)
        self._hand_over = hand_over
        self._in_flight: _InFlight | None = None
        self._is_blocked = False

    @property
    def idle(self) -> bool:
        """No step can do anything before the next message. There is no request, or all wait for another node."""
        return self.scheduler.idle or self._is_blocked

    def submit(self, message: Order) -> None:
        self._is_blocked = False
        match message:
            case Job():
                self.grammars.add(message)
                self._restricted.add(message)
                self.scheduler.add(message)
            case Jobs():
                for job in message.unpack():
                    self.submit(job)
            case Abort(request_id):
                self.scheduler.abort(request_id)
                self.grammars.drop(request_id)
                self._restricted.drop(request_id)
            case ResetPrefixCache():
                self.scheduler.cache.forget()
            case Release(lease):
                self.scheduler.cache.end_lease(lease)
            case Settle(request_id, intact):
                self.scheduler.settle(request_id, intact=intact)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Queue the next step, and only then wait for the one before it."""
        with self.ranks.in_step():
            updates = self._step()
        while self.scheduler.outbox:
            assert self._hand_over
            self._hand_over(self.scheduler.outbox.pop(0))
        return updates

    @torch.inference_mode()
    def reset(self) -> None:
        """Forget all requests and the prefix cache. This is safe after an exception anywhere in `step`."""
        self.scheduler.reset()
        self._in_flight = None
        self.grammars.clear()
        self._restricted.clear()
        self.runner.reset()

    def close(self) -> None:
        """Stop the other ranks."""
        try:
            self.runner.close()
        finally:
            self.ranks.close()

    def _step(self) -> list[Update]:
        late = self.grammars.late()
        step = self.scheduler.schedule(held=late)
        self._is_blocked = step is None and self._in_flight is None and not late
        if step is None:
            if self._in_flight is None:
                self.grammars.linger(late)
            return self._complete()
        step = self._restricted.mark(step)
        self.ranks.tell(RunStep(step))
        for span in step.spans:
            self.grammars.begin(span.request_id)
        if any(span.has_mask_or_bias or span.slack for span in step.spans):
            return self._step_in_halves(step)
        wait = self.runner.launch(step)
        updates = self._complete()
        self._in_flight = _InFlight(step, wait)
        return updates

    def _complete(self) -> list[Update]:
        previous = self._in_flight
        if previous is None:
            return []
        self._in_flight = None
        updates = self.scheduler.complete(previous.step, previous.wait())
        self.grammars.advance(updates)
        for update in updates:
            self._restricted.advance(update)
        return updates

    def _step_in_halves(self, step: Step) -> list[Update]:
        """Run a step whose sampling depends on the last step's tokens, which the host reads during the forward pass.

        Masks depend on those, and random numbers on their count.
        If a request's mask is late, the device keeps its logits until the mask is ready, and the others go on.
        """
        updates = []
        if not self.runner.is_busy():  # On the CPU, `start` is the forward pass.
            updates += self._complete()
        self.runner.start(step)
        updates += self._complete()
        step = self.scheduler.locate(step)
        drafts = self.runner.drafts(step)
        wanted = {span.request_id for span in step.spans if span.samples and span.sampling.masked}
        of_grammars = self.grammars.collect(wanted, drafts, self.runner.is_busy)
        masks = {request_id: mask.bits for request_id, mask in of_grammars.items()}
        restricted = self._restricted.masks(wanted, drafts, masks)
        masks |= restricted
        wait = self.runner.sample(step, masks)
        self._in_flight = _InFlight(self.scheduler.postpone(step, wanted - masks.keys()), wait)
        errors = {request_id: NO_TOKEN_LEFT for request_id, (first, *_) in restricted.items() if not first}
        errors |= {request_id: mask.error for request_id, mask in of_grammars.items() if mask.error}
        for request_id, error in errors.items():
            self.submit(Abort(request_id))
            updates.append(Update(request_id, token=0, finish_reason="error", cached_tokens=0, error=error))
        return updates
