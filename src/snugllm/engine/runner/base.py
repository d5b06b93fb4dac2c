"""Running steps on the device without waiting for them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, TypeAlias

import torch

from snugllm.engine.ranks.groups import Group
from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.engine.runner.offloading import Offloading
from snugllm.engine.runner.scores import read_scores
from snugllm.engine.runner.staging import Staging, SteeringStaging, sample_work, seen_row
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Span, Step, StepShape

Wait: TypeAlias = Callable[[], tuple[list[int], dict[int, list[TokenScore]]]]
"""Waits for a step, and gives the token sampled after each span, and any scores by request."""


class Runner:
    """On the CPU, events do nothing and a step is done when `launch` returns."""

    def __init__(self, program: Program, plan: Plan, group: Group | None = None) -> None:
        self.program = program
        self.dispatcher = Dispatcher(plan, program.weights.shard.rank, group)
        self._group = group
        pinned = plan.gpu is not None
        self._staging = Staging(plan.limits, pinned=pinned)
        self._steering = SteeringStaging(plan.limits, plan.model.vocab_size, pinned=pinned)
        self._device = torch.get_device_module(program.logits.device)
        self._uploaded: Any = self._event()
        # One of each for the step that the host is reading, and one for the step in flight.
        self._results = cycle(torch.empty(2, plan.limits.max_num_seqs, dtype=torch.int64, pin_memory=pinned))
        self._scores = cycle(torch.empty(2, *program.scores.shape, pin_memory=pinned))
        self.offloading = Offloading(program.host) if program.host else None

    def launch(self, step: Step) -> Wait:
        """Queue a step that has no steered span."""
        self.start(step)
        return self.sample(step, {})

    def start(self, step: Step) -> None:
        """Queue a step's forward pass."""
        program, shape = self.program, self._padded(step)
        self._upload(list(step.spans), shape)
        for span in step.spans:
            if span.history:
                program.seen[span.slot].copy_(seen_row(span.history, program.seen.shape[1]), non_blocking=True)
        if self.offloading:
            self.offloading.rebalance(shape)
        self._expect(shape)
        self._forward(shape)

    def is_busy(self) -> bool:
        """Whether the device still has queued work."""
        return False

    def sample(self, step: Step, masks: Mapping[int, bytes]) -> Wait:
        """Queue the rest of a step. If any span is steered, the step before it must have been waited for."""
        program, work = self.program, sample_work(step.spans)
        if work.steer:
            self._steer(step.spans, masks)
        tokens = program.sample(self.dispatcher, len(step.spans), work)
        self._share_tokens()
        result: torch.Tensor = next(self._results)[: len(tokens)].copy_(tokens, non_blocking=True)
        scores = None
        if step.scores:
            program.score(self.dispatcher, tokens)
            rows = slice(step.shape.tokens)
            scores = next(self._scores)[rows].copy_(program.scores[rows], non_blocking=True)
        done = self._event()
        done.record()

        def wait() -> tuple[list[int], dict[int, list[TokenScore]]]:
            done.synchronize()
            if self.offloading:
                self.offloading.check()
            return result.tolist(), {} if scores is None else read_scores(step, scores.numpy(), program.seen.shape[1])

        return wait

    def follow(self, step: Step) -> None:
        """Queue a step on a rank that does not sample. So ranks need no masks, and cannot draw different tokens."""
        self.start(step)
        self._share_tokens()
        if self.offloading:
            self.offloading.check()

    def close(self) -> None:
        """Before its group is closed."""

    def reset(self) -> None:
        if self.offloading:
            self._device.synchronize()
            self.offloading.reset()
            self._device.synchronize()

    def _share_tokens(self) -> None:
        if self._group:
            self._group.broadcast(self.program.last_sampled)

    def _event(self) -> Any:
        return self._device.Event()

    def _upload(self, spans: list[Span], shape: StepShape) -> None:
        self._uploaded.synchronize()  # The last step's copy was queued behind a step that has been read by now.
        staged = self._staging.write(spans, shape)
        self.program.inputs.buffer[: len(staged)].copy_(staged, non_blocking=True)
        self.program.libraries.prepare(self._staging.table, shape)
        self._uploaded.record()

    def _steer(self, spans: Sequence[Span], masks: Mapping[int, bytes]) -> None:
        staged = self._steering.write(spans, masks)
        self.program.steering[: len(staged)].copy_(staged, non_blocking=True)

    def _expect(self, shape: StepShape) -> None:
        if self.offloading:
            self.offloading.expect(shape)

    def _padded(self, step: Step) -> StepShape:
        return step.shape

    def _forward(self, shape: StepShape) -> None:
        self.program.forward(self.dispatcher, shape)
