"""On the CPU, the runner records the smallest decode steps before the first request, and replays them."""

from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.base import Runner
from snugllm.engine.runner.passes import Passes
from snugllm.engine.runner.recording import Buffers, RecordedPasses
from snugllm.kernels.launch import FEW_TOKENS
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.step import Bucket, StepShape


class CpuRunner(Runner):
    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        super().__init__(program, plan, group)
        self.replays = 0
        self.buffers = Buffers()
        self._recorded: dict[Bucket, RecordedPasses] = {}
        for drafts, most_rows in plan.limits.rows_by_drafts.items():
            for rows in range(1, min(1 if drafts else FEW_TOKENS, most_rows) + 1):
                bucket = Bucket.decoding(rows, drafts)
                self._upload([], bucket, StepShape.decoding(rows, drafts))
                self._recorded[bucket] = RecordedPasses(program, self.dispatcher, bucket, self.buffers)

    def _passes_for(self, bucket: Bucket, shape: StepShape) -> Passes:
        is_watched = self._run is not self.dispatcher
        if bucket not in self._recorded or is_watched:
            return super()._passes_for(bucket, shape)
        self.replays += 1
        return self._recorded[bucket]
