"""A runner queues steps on the device without waiting for them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, TypeAlias

import torch
from torch import Tensor

from snugllm.engine.copies import StateCopier
from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.engine.runner.offloading import Offloading
from snugllm.engine.runner.sampling import MaskAndBiasStaging, sample_work, seen_row
from snugllm.engine.runner.scores import read_scores
from snugllm.engine.runner.staging import Staging
from snugllm.kernels.operation import Operation, Out, Run
from snugllm.model.batch import at_once
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Bucket, Span, Step, StepShape

Wait: TypeAlias = Callable[[], tuple[list[int], dict[int, list[TokenScore]]]]
"""It waits for a step, and returns the token sampled after each span, and any scores by request."""


class Runner:
    """This runner computes each step afresh. On the CPU, events do nothing and a step is done when `launch` returns."""

    on_logits: Callable[[int, int, Tensor], None] | None = None
    """If set, it gets a request's id, the position that is about to be sampled, and a copy of the logits for it."""

    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        self.program = program
        self.buckets = plan.buckets
        self.dispatcher = Dispatcher(plan, program.weights.shard.rank)
        self._run: Run = self.dispatcher
        self.offloading = Offloading(program.host) if program.host else None
        self._copier = StateCopier(program.stores)
        self._group = group
        self._vocab_size = plan.model.vocab_size
        self._device = torch.get_device_module(program.logits.device)
        self._uploaded: Any = self._event()
        buffers = program.host_buffers
        self._staging = Staging(buffers.inputs, plan.limits)
        self._masks_and_biases = MaskAndBiasStaging(buffers.masks_and_biases)
        self._tokens = cycle(buffers.tokens)
        self._scores = cycle(buffers.scores)

    def launch(self, step: Step) -> Wait:
        """Queue the whole of a step that has no span with a grammar mask or a logit bias."""
        self.start(step)
        return self.sample(step, {})

    def start(self, step: Step) -> None:
        """Queue a step's copies, and then all that leads to its logits."""
        self._copier.carry_out(step.copies)
        shape = step.shape
        bucket = self._bucket_for(shape)
        self._upload(step.spans, bucket, shape)
        if step.only_samples:
            for row, span in enumerate(step.spans):
                self.program.recall_logits(row, span.slot)
            return
        for span in step.spans:
            if span.history:
                self.program.seen[span.slot].copy_(seen_row(span.history, self._vocab_size), non_blocking=True)
        if self.offloading:
            self.offloading.rebalance(bucket)
        self._expect(bucket)
        self._compute(bucket, shape)

    def is_busy(self) -> bool:
        """Tell whether the device still has queued work."""
        return False

    def sample(self, step: Step, masks: Mapping[int, bytes]) -> Wait:
        """Queue the rest of a step. If any span has a mask or a bias, the step before it must have been waited for.

        The token of a span whose mask is missing will be thrown away. Its logits are kept, and penalties ignore it.
        """
        tokens = next(self._tokens)[: len(step.spans)]
        scores = next(self._scores)[: step.shape.tokens] if step.scores else None
        self._sample_into(tokens, scores, step.spans, masks)
        done = self._event()
        done.record()

        def wait() -> tuple[list[int], dict[int, list[TokenScore]]]:
            done.synchronize()
            if self.offloading:
                self.offloading.check()
            if scores is None:
                return tokens.tolist(), {}
            return tokens.tolist(), read_scores(step, scores.numpy(), self._vocab_size)

        return wait

    def follow(self, step: Step) -> None:
        """Queue a step on a rank that does not sample. So ranks need no masks, and cannot draw different tokens."""
        self.start(step)
        self._share_tokens()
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

    def _sample_into(
        self, tokens: Tensor, scores: Tensor | None, spans: Sequence[Span], masks: Mapping[int, bytes]
    ) -> None:
        """Queue the sampler, and the copies of its results to the host."""
        program = self.program
        if self.on_logits:
            for span, logits in zip(spans, program.logits, strict=False):
                if span.samples:
                    self.on_logits(span.request_id, span.end, logits.to("cpu", copy=True))
        work = sample_work(spans)
        if work.mask_and_bias:
            self._copy_masks_and_biases(spans, masks)
        sampled = program.sample(self._run, len(spans), work)
        for row, span in enumerate(spans):
            if span.samples and span.sampling.masked and span.request_id not in masks:
                program.keep_logits(row, span.slot)
                if span.sampling.penalised:
                    program.forget_sample(span.slot, sampled[row : row + 1])
        self._share_tokens()
        tokens.copy_(sampled, non_blocking=True)
        if scores is not None:
            program.score(self._run, sampled)
            scores.copy_(program.scores[: len(scores)], non_blocking=True)

    def _share_tokens(self) -> None:
        if self._group:
            self._group.broadcast(self.program.last_sampled)

    def _event(self) -> Any:
        return self._device.Event()

    def _upload(self, spans: Sequence[Span], bucket: Bucket, shape: StepShape) -> None:
        self._uploaded.synchronize()  # The last step's copy was queued behind a step that has been read by now.
        staged = self._staging.write(spans, bucket)
        self.program.inputs.buffer[: len(staged)].copy_(staged, non_blocking=True)
        self.program.prepare(self._staging.tensors, bucket, shape)
        self._uploaded.record()

    def _copy_masks_and_biases(self, spans: Sequence[Span], masks: Mapping[int, bytes]) -> None:
        staged = self._masks_and_biases.write(spans, masks)
        self.program.masks_and_biases[: len(staged)].copy_(staged, non_blocking=True)

    def _expect(self, bucket: Bucket) -> None:
        if self.offloading:
            self.offloading.expect(bucket)

    def _bucket_for(self, shape: StepShape) -> Bucket:
        return shape.exact_bucket

    def _compute(self, bucket: Bucket, shape: StepShape) -> None:
        batch = self.program.batch(self._run, bucket, at_once(shape))
        self.program.finish(batch, shape, self.program.forward(batch))
