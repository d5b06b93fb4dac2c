"""On the CPU, the runner records the smallest decode steps before the first request, and replays them."""

from snugllm.engine.ranks.groups import RankGroup
from snugllm.engine.runner.base import Runner
from snugllm.engine.runner.recording import Buffers, RecordedPass
from snugllm.kernels.launch import FEW_TOKENS
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.step import Bucket, StepShape


class CpuRunner(Runner):
    def __init__(self, program: Program, plan: Plan, group: RankGroup | None = None) -> None:
        super().__init__(program, plan, group)
        self.replays = 0
        self.buffers = Buffers()
        self._passes: dict[Bucket, RecordedPass] = {}
        for rows in range(1, min(FEW_TOKENS, plan.limits.max_num_seqs) + 1):
            bucket = Bucket.decoding(rows)
            self._upload([], bucket, StepShape.decoding(rows))
            self._passes[bucket] = RecordedPass(program, self.dispatcher, bucket, self.buffers)

    def _compute(self, bucket: Bucket, shape: StepShape) -> None:
        is_watched = self._run is not self.dispatcher
        if bucket in self._passes and not is_watched:
            self._passes[bucket].replay()
            self.replays += 1
        else:
            super()._compute(bucket, shape)
