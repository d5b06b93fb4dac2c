"""Running steps on the device without waiting for them."""

import weakref
from collections.abc import Callable
from itertools import cycle
from typing import Any, TypeAlias

import torch

from snugllm.kernels.handoff import STALLED
from snugllm.program.program import Program
from snugllm.runtime.dispatch import Dispatcher
from snugllm.runtime.host_worker import HostWorker
from snugllm.runtime.scores import read_scores
from snugllm.runtime.staging import Staging, sample_work, seen_row
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.plan import Plan
from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Span, Step, StepShape

Wait: TypeAlias = Callable[[], tuple[list[int], dict[int, list[TokenScore]]]]
"""Waits for a step, and gives the token sampled after each span, and any scores by request."""


class Runner:
    """On the CPU, events do nothing and a step is done when `launch` returns."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self.program = program
        self.dispatcher = Dispatcher(plan)
        pinned = plan.gpu is not None
        self._staging = Staging(plan.limits, pinned=pinned)
        self._device = torch.get_device_module(program.logits.device)
        self._uploaded: Any = self._device.Event()
        # One of each for the step that the host is reading, and one for the step in flight.
        self._results = cycle(torch.empty(2, plan.limits.max_num_seqs, dtype=torch.int64, pin_memory=pinned))
        self._scores = cycle(torch.empty(2, *program.scores.shape, pin_memory=pinned))
        self._worker: HostWorker | None = None
        self.reset()

    def launch(self, step: Step) -> Wait:
        """Queue a step."""
        program, shape = self.program, self._padded(step.shape)
        self._upload(list(step.spans), shape)
        for span in step.spans:
            if span.history:
                program.seen[span.slot].copy_(seen_row(span.history, program.seen.shape[1]), non_blocking=True)
        self._expect(shape)
        self._forward(shape)
        tokens = program.sample(self.dispatcher, len(step.spans), sample_work(step.spans))
        result: torch.Tensor = next(self._results)[: len(tokens)].copy_(tokens, non_blocking=True)
        scores = None
        if step.scores:
            program.score(self.dispatcher, tokens)
            scores = next(self._scores)[: shape.tokens].copy_(program.scores[: shape.tokens], non_blocking=True)
        done = self._device.Event()
        done.record()

        def wait() -> tuple[list[int], dict[int, list[TokenScore]]]:
            done.synchronize()
            if program.host and program.host.mailbox.signals[STALLED]:
                raise EngineDeadError("The CPU's worker for experts in host memory stopped answering.")
            return result.tolist(), {} if scores is None else read_scores(step, scores.numpy(), program.seen.shape[1])

        return wait

    def reset(self) -> None:
        """Start a fresh worker for experts in host memory: an interrupted step may have left a job half done."""
        if (host := self.program.host) is None:
            return
        if self._worker:
            self._device.synchronize()
            self._worker.close()
        host.mailbox.signals.zero_()
        self._worker = HostWorker(host.mailbox, host.banks)
        weakref.finalize(self, _stop, self._worker, host.mailbox.signals)

    def _upload(self, spans: list[Span], shape: StepShape) -> None:
        self._uploaded.synchronize()  # The last step's copy was queued behind a step that has been read by now.
        staged = self._staging.write(spans, shape)
        self.program.inputs.buffer[: len(staged)].copy_(staged, non_blocking=True)
        self._uploaded.record()

    def _expect(self, shape: StepShape) -> None:
        if self._worker and self.program.host:
            self._worker.expect(self.program.host.jobs(shape))

    def _padded(self, shape: StepShape) -> StepShape:
        return shape

    def _forward(self, shape: StepShape) -> None:
        self.program.forward(self.dispatcher, shape)


@torch.inference_mode()
def _stop(worker: HostWorker, signals: torch.Tensor) -> None:
    signals[STALLED] = 1  # A step in flight must not wait for it.
    worker.close()
