"""Sending steps to the device without waiting for them."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch

from snugllm.program.program import Program
from snugllm.runtime.dispatch import Dispatcher
from snugllm.runtime.staging import Staging, sample_work, seen_row
from snugllm.spec.plan import Plan
from snugllm.spec.step import Span, Step, StepShape


class Runner:
    """On the CPU, events do nothing and a step is done when `launch` returns."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self.program = program
        self.dispatcher = Dispatcher(plan)
        pinned = plan.gpu is not None
        self._staging = Staging(plan.limits, pinned=pinned)
        self._event: Callable[[], Any] = torch.get_device_module(program.logits.device).Event
        self._uploaded = self._event()
        # One for the step that the host is reading, and one for the step in flight.
        self._results = cycle(torch.empty(2, plan.limits.max_num_seqs, dtype=torch.int64, pin_memory=pinned))

    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Queue a step. The result waits for it, and gives the token sampled after each span."""
        program, shape = self.program, self._padded(step.shape)
        self._upload(list(step.spans), shape)
        for span in step.spans:
            if span.history:
                program.seen[span.slot].copy_(seen_row(span.history, program.seen.shape[1]), non_blocking=True)
        self._forward(shape)
        tokens = program.sample(self.dispatcher, len(step.spans), sample_work(step.spans))
        result: torch.Tensor = next(self._results)[: len(tokens)].copy_(tokens, non_blocking=True)
        done = self._event()
        done.record()

        def wait() -> list[int]:
            done.synchronize()
            return result.tolist()

        return wait

    def _upload(self, spans: list[Span], shape: StepShape) -> None:
        self._uploaded.synchronize()  # The last step's copy was queued behind a step that has been read by now.
        staged = self._staging.write(spans, shape)
        self.program.inputs.buffer[: len(staged)].copy_(staged, non_blocking=True)
        self._uploaded.record()

    def _padded(self, shape: StepShape) -> StepShape:
        return shape

    def _forward(self, shape: StepShape) -> None:
        self.program.forward(self.dispatcher, shape)
