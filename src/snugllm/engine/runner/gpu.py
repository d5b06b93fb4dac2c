"""On a GPU, the runner loads, captures and reserves everything before the first request."""

from collections.abc import Mapping
from functools import cache

import torch

from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.base import Runner, Wait
from snugllm.kernels.launch import FEW_TOKENS
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.program import Program
from snugllm.planner.plan import Ledger, Plan
from snugllm.spec.step import Step, StepShape
from snugllm.system.console import progress_bar


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, and cuBLAS keeps a workspace for each one it meets."""
    return torch.cuda.Stream(device)


class GpuRunner(Runner):
    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        super().__init__(program, plan, group)
        self.replays = 0
        self._planned = plan.graphs
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._stream = _stream(program.logits.device)
        torch.cuda.synchronize()  # The weights came on another stream.
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            self._warm_up(plan)
        torch.cuda.synchronize()

    def _warm_up(self, plan: Plan) -> None:
        graphed = sorted(plan.graphs.shapes, key=lambda shape: -shape.tokens)  # The smaller reuse the largest's memory.
        with progress_bar("Warming up", len(graphed) + len(plan.shapes)) as advance:
            pool = torch.cuda.graph_pool_handle()
            for shape in graphed:
                self._capture(shape, pool)
                advance(1)
            # cuBLAS takes its workspace at its first use, which would pin the block below. The smallest steps skip it.
            with_cublas = [shape for shape in plan.shapes if shape.tokens > FEW_TOKENS]
            self._rehearse_forward((with_cublas or plan.shapes)[0])
            # Without it, large steps would scatter their tensors and pass the plan.
            self._reserve_workspace(plan.devices[self.program.weights.shard.rank])
            for shape in plan.shapes:
                self._rehearse_forward(shape)
                self._rehearse_sampling(shape.spans)
                advance(1)
        for spans in plan.graphs.sizes:  # torch's own kernels vary with the size.
            self._rehearse_sampling(spans)
        self.dispatcher.launcher.require_all_loaded()

    def start(self, step: Step) -> None:
        with torch.cuda.stream(self._stream):
            super().start(step)

    def is_busy(self) -> bool:
        return not self._stream.query()

    def sample(self, step: Step, masks: Mapping[int, bytes]) -> Wait:
        with torch.cuda.stream(self._stream):
            return super().sample(step, masks)

    def follow(self, step: Step) -> None:
        with torch.cuda.stream(self._stream):
            super().follow(step)

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()

    def _event(self) -> torch.cuda.Event:
        """A thread that spins on one would take a core from the CPU's experts."""
        return torch.cuda.Event(blocking=self.program.host is not None)

    def _padded(self, step: Step) -> StepShape:
        return self._planned.holding(step) or step.shape

    def _forward(self, shape: StepShape) -> None:
        if shape in self._graphs:
            self._graphs[shape].replay()
            self.replays += 1
        else:
            super()._forward(shape)

    def _rehearse_forward(self, shape: StepShape) -> None:
        """Run a step that is all padding."""
        self._upload([], shape)
        self._expect(shape)
        super()._forward(shape)

    def _rehearse_sampling(self, spans: int) -> None:
        self._copy_masks_and_biases([], {})
        for work in (SampleWork(), SampleWork(penalise=False, randomise=False, truncate=False, mask_and_bias=False)):
            tokens = self.program.sample(self.dispatcher, spans, work)
        self._share_tokens()
        self.program.score(self.dispatcher, tokens)

    def _capture(self, shape: StepShape, pool: torch.cuda._POOL_HANDLE) -> None:
        self._rehearse_forward(shape)  # A capture allows no kernel to be loaded.
        graph = torch.cuda.CUDAGraph()
        self._graphs[shape] = graph
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            super()._forward(shape)
        self._expect(shape)
        graph.replay()  # The first replay uploads the graph.

    def _reserve_workspace(self, ledger: Ledger) -> None:
        """Leave one free block in torch's cache. Steps split it, it joins up again, and nobody else can take it."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        size = ledger.items["workspace"] + ledger.items["fragmentation_allowance"]
        torch.empty(size, dtype=torch.uint8, device=self._stream.device)
