"""A runner queues steps on the device without waiting for them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, takewhile
from typing import Any, TypeAlias

import torch
from torch import Tensor

from snugllm.engine.copies import Copier
from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.clocks import StepEnd
from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.engine.runner.offloading import Offloading
from snugllm.engine.runner.passes import EagerPasses, OnlyAccepting, Passes
from snugllm.engine.runner.results import read_result
from snugllm.engine.runner.sampling import MaskAndBiasStaging, Masks, sample_work, seen_row, write_settings
from snugllm.engine.runner.staging import Staging
from snugllm.kernels.operation import Operation, Out, Run
from snugllm.kernels.rows.place import NO_DRAFT
from snugllm.model.program import Program
from snugllm.model.slots import outcome_rows
from snugllm.planner.plan import Plan
from snugllm.spec.step import Bucket, Span, Step, StepResult, StepShape

Wait: TypeAlias = Callable[[], StepResult]
"""It waits for a step."""


class Runner:
    """This runner computes each step afresh. On the CPU, events do nothing and a step is done when `launch` returns."""

    on_logits: Callable[[int, int, Tensor], None] | None = None
    """If set, it gets a request's id, the position that is about to be sampled, and a copy of the logits for it."""

    # These belong to the step that has been started.
    _bucket: Bucket
    _passes: Passes

    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        self.program = program
        self.buckets = plan.buckets
        self.dispatcher = Dispatcher(plan, program.weights.shard.rank)
        self._run: Run = self.dispatcher
        self.offloading = Offloading(program.host) if program.host else None
        self._copier = Copier(program, self.dispatcher)
        self._group = group
        self._vocab_size = plan.model.vocab_size
        self._device = torch.get_device_module(program.sampler.logits.device)
        self._uploaded: Any = self._event()
        self._drafts_copied: Any = self._event()
        self._end = self._mark_end()  # of the newest step
        buffers = program.host_buffers
        self._staging = Staging(buffers.inputs, plan.limits)
        self._masks_and_biases = MaskAndBiasStaging(buffers.masks_and_biases, buffers.mask_and_bias_rows)
        self._turns = cycle(zip(buffers.settings, buffers.outcomes, buffers.scores, strict=True))

    def launch(self, step: Step) -> Wait:
        """Queue the whole of a step that has no span with slack, a grammar mask or a logit bias."""
        self.start(step)
        return self.sample(step, {})

    def start(self, step: Step) -> None:
        """Queue a step's copies, and then all that leads to its logits."""
        self._copier.carry_out(step)
        shape = step.shape
        bucket = self._bucket = self._bucket_for(shape)
        self._upload(step.spans, bucket, shape)
        if step.only_samples:
            self._passes = OnlyAccepting(self.program, self._run, bucket, shape)
            for row, span in enumerate(step.spans):
                self.program.sampler.recall_logits(row, span.slot)
            return
        for span in step.spans:
            self._copy_history(span)
        if self.program.host:
            self.program.host.before_step(bucket)
        self._expect(bucket)
        self._passes = self._passes_for(bucket, shape)
        if step.drafts:
            self._passes.propose()
            if any(span.sampling.masked for span in step.spans):
                self.program.host_buffers.drafts.copy_(self.program.slots.drafts, non_blocking=True)
                self._drafts_copied.record()
        self._passes.forward(shape)

    def is_busy(self) -> bool:
        """Tell whether the device still has queued work."""
        return False

    def drafts(self, step: Step) -> dict[int, list[int]]:
        """Wait for the drafts of a step that has been started, and return those of each request that has masks."""
        masked = {span.request_id: row for row, span in enumerate(step.spans) if span.sampling.masked}
        if not (step.drafts and masked):
            return {}
        self._drafts_copied.synchronize()
        rows = self.program.host_buffers.drafts[: len(step.spans), : step.drafts].tolist()
        return {request_id: list(takewhile(NO_DRAFT.__ne__, rows[row])) for request_id, row in masked.items()}

    def sample(self, step: Step, masks: Masks) -> Wait:
        """Queue the rest of a step. If any span had slack, a mask or a bias, the step before it must be complete.

        A span has only as many tokens as it has masks, if it needs any. If it has none, its logits are kept.
        """
        program = self.program
        spans = len(step.spans)
        settings, all_outcomes, all_scores = next(self._turns)
        self._show_logits(step)
        self._sample(step, masks, settings)
        self._accept()
        outcomes = outcome_rows(all_outcomes, self._bucket, spans)
        outcomes.copy_(outcome_rows(program.slots.outcomes, self._bucket, spans), non_blocking=True)
        scores = None
        if step.scores:
            program.sampler.score(self._run, self._bucket, spans)
            tokens = step.shape.tokens
            scores = all_scores[:tokens].copy_(program.sampler.scores[:tokens], non_blocking=True).numpy()
        last_end = self._end
        end = self._end = self._mark_end()

        def wait() -> StepResult:
            end.wait()
            if self.offloading:
                self.offloading.check()
            result = read_result(step, outcomes.numpy(), scores, self._vocab_size)
            return result._replace(seconds=end.seconds_since(last_end))

        return wait

    def follow(self, step: Step) -> None:
        """Queue a step on a rank that does not sample. So ranks need no masks, and cannot draw different tokens."""
        self.start(step)
        self._accept()
        if self.offloading:
            self.offloading.check()

    @contextmanager
    def watching(self, after: Callable[[Operation[Any], Any, float], None]) -> Iterator[None]:
        """Within the block, `after` gets each operation that runs outside a graph, its result, and when it began."""

        def watched(operation: Operation[Out], /) -> Out:
            start = time.perf_counter()
            out = self.dispatcher(operation)
            after(operation, out, start)
            return out

        self._run = watched
        try:
            yield
        finally:
            self._run = self.dispatcher

    def close(self) -> None:
        """Let go of all that uses the ranks' group, which is about to be closed."""

    def reset(self) -> None:
        """Recover from an exception in the middle of a step."""
        if self.offloading:
            self._device.synchronize()
            self.offloading.reset()
            self._device.synchronize()

    def _copy_history(self, span: Span) -> None:
        if span.history is None:
            return
        self.program.drafter.begin(span.slot, span.history)
        if span.sampling.penalised:
            self.program.sampler.seen[span.slot].copy_(seen_row(span.history, self._vocab_size), non_blocking=True)

    def _show_logits(self, step: Step) -> None:
        if self.on_logits is None:
            return
        rows = self.program.sampler.logits.split(step.width)
        for span, own in zip(step.spans, rows, strict=False):
            for position, logits in enumerate(own if span.samples else (), span.end):
                self.on_logits(span.request_id, position, logits.to("cpu", copy=True))

    def _sample(self, step: Step, masks: Masks, settings_buffer: Tensor) -> None:
        sampler = self.program.sampler
        _copy_to_start(sampler.settings, write_settings(step, settings_buffer))
        work = sample_work(step.spans)
        if work.mask_and_bias:
            self._copy_masks_and_biases(step, masks)
            for row, span in enumerate(step.spans):
                if span.samples and span.sampling.masked and span.request_id not in masks:
                    sampler.keep_logits(row * step.width, span.slot)
        sampler.sample(self._run, self._bucket, len(step.spans), work)

    def _accept(self) -> None:
        self._share_samples()
        self._passes.accept()

    def _share_samples(self) -> None:
        if self._group:
            self._group.broadcast(self.program.sampler.sampled)

    def _event(self) -> Any:
        return self._device.Event()

    def _mark_end(self) -> StepEnd:
        return StepEnd()

    def _upload(self, spans: Sequence[Span], bucket: Bucket, shape: StepShape) -> None:
        self._uploaded.synchronize()  # The last step's copy was queued behind a step that has been read by now.
        _copy_to_start(self.program.inputs.buffer, self._staging.write(spans, bucket))
        self.program.prepare(self._staging.tensors, bucket, shape)
        self._uploaded.record()

    def _copy_masks_and_biases(self, step: Step, masks: Masks) -> None:
        table, rows = self._masks_and_biases.write(step, masks)
        _copy_to_start(self.program.sampler.masks_and_biases, table)
        _copy_to_start(self.program.sampler.mask_and_bias_rows, rows)

    def _expect(self, bucket: Bucket) -> None:
        if self.offloading:
            self.offloading.expect(bucket)

    def _bucket_for(self, shape: StepShape) -> Bucket:
        return shape.exact_bucket

    def _passes_for(self, bucket: Bucket, shape: StepShape) -> Passes:
        return EagerPasses(self.program, self._run, bucket, shape)


def _copy_to_start(target: Tensor, staged: Tensor) -> None:
    target[: len(staged)].copy_(staged, non_blocking=True)
