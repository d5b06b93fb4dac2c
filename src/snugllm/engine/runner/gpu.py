"""On a GPU, the runner loads, captures and reserves everything before the first request."""

from functools import cache

import torch

from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.base import Runner, Wait
from snugllm.engine.runner.clocks import GpuStepEnd, StepEnd
from snugllm.engine.runner.graphs import CapturedPasses
from snugllm.engine.runner.passes import EagerPasses, Passes
from snugllm.engine.runner.sampling import Masks
from snugllm.kernels.launch import FEW_TOKENS
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.batch import at_once
from snugllm.model.program import Program
from snugllm.planner.buckets import extreme_shapes
from snugllm.planner.plan import Ledger, Plan
from snugllm.spec.step import Bucket, Step, StepShape
from snugllm.system.console import progress_bar


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, and cuBLAS keeps a workspace for each one it meets."""
    return torch.cuda.Stream(device)


class GpuRunner(Runner):
    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        super().__init__(program, plan, group)
        self.replays = 0
        self._captured: dict[Bucket, CapturedPasses] = {}
        self._stream = _stream(program.sampler.logits.device)
        torch.cuda.synchronize()  # The weights came on another stream.
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            self._warm_up(plan)
        torch.cuda.synchronize()

    def _warm_up(self, plan: Plan) -> None:
        buckets = plan.buckets
        graphed = sorted(buckets.graphed, reverse=True)  # The smaller reuse the largest's memory.
        rehearsed = buckets.largest_of_each_class
        with progress_bar("Warming up", len(graphed) + len(rehearsed)) as advance:
            pool = torch.cuda.graph_pool_handle()
            for bucket in graphed:
                self._capture(bucket, pool)
                advance(1)
            # cuBLAS takes its workspace at its first use, which would pin the block below. The smallest steps skip it.
            with_cublas = [bucket for bucket in rehearsed if bucket.tokens > FEW_TOKENS]
            self._rehearse((with_cublas or rehearsed)[0])
            # Without it, large steps would scatter their tensors and pass the plan.
            self._reserve_workspace(plan.devices[self.program.weights.shard.rank])
            for bucket in rehearsed:
                self._rehearse(bucket)
                advance(1)
        for bucket in (*buckets.decoding, *buckets.mixed[-1:]):  # torch's own kernels vary with the size.
            self._rehearse_sampling(bucket)
        self._copier.rehearse()
        self.dispatcher.launcher.require_all_loaded()

    def start(self, step: Step) -> None:
        with torch.cuda.stream(self._stream):
            super().start(step)

    def is_busy(self) -> bool:
        return not self._stream.query()

    def sample(self, step: Step, masks: Masks) -> Wait:
        with torch.cuda.stream(self._stream):
            return super().sample(step, masks)

    def follow(self, step: Step) -> None:
        with torch.cuda.stream(self._stream):
            super().follow(step)

    def close(self) -> None:
        self._stream.synchronize()
        while self._captured:
            _, captured = self._captured.popitem()
            captured.close()

    def _event(self) -> torch.cuda.Event:
        """A thread that spins on one would take a core from the CPU's experts."""
        return torch.cuda.Event(blocking=self.program.host is not None)

    def _bucket_for(self, shape: StepShape) -> Bucket:
        return self.buckets.holding(shape)

    def _mark_end(self) -> StepEnd:
        return GpuStepEnd(sleeps=self.program.host is not None)

    def _passes_for(self, bucket: Bucket, shape: StepShape) -> Passes:
        if bucket not in self._captured:
            return super()._passes_for(bucket, shape)
        self.replays += 1
        return self._captured[bucket]

    def _rehearse(self, bucket: Bucket) -> None:
        """Run steps that are all padding, in each way that the bucket's cuts can go."""
        for shape in extreme_shapes(bucket):
            self._upload([], bucket, shape)
            self._expect(bucket)
            passes = EagerPasses(self.program, self.dispatcher, bucket, shape)
            if bucket.drafts:
                passes.propose()
            passes.forward(shape)
            passes.accept()

    def _rehearse_sampling(self, bucket: Bucket) -> None:
        sampler = self.program.sampler
        self._upload([], bucket, extreme_shapes(bucket)[0])
        self._copy_masks_and_biases(Step([]), {})
        for work in (SampleWork(), SampleWork(penalise=False, randomise=False, truncate=False, mask_and_bias=False)):
            sampler.sample(self.dispatcher, bucket, bucket.rows, work)
        self._share_samples()
        sampler.score(self.dispatcher, bucket, bucket.rows)

    def _capture(self, bucket: Bucket, pool: torch.cuda._POOL_HANDLE) -> None:
        self._upload([], bucket, extreme_shapes(bucket)[0])
        self._expect(bucket)
        # A capture allows no kernel to be loaded, so the passes run first, without their cuts.
        self.program.rehearse(self.program.batch(self.dispatcher, bucket, at_once()))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._captured[bucket] = CapturedPasses(self.program, self.dispatcher, bucket, pool)
        self._expect(bucket)
        self._captured[bucket].upload()

    def _reserve_workspace(self, ledger: Ledger) -> None:
        """Leave one free block in torch's cache. Steps split it, it joins up again, and nobody else can take it."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        size = ledger.items["workspace"] + ledger.items["fragmentation_allowance"]
        torch.empty(size, dtype=torch.uint8, device=self._stream.device)
