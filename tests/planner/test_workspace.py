"""Steps fit the block that start-up reserves, when it is split as torch's allocator splits it."""

import weakref

import pytest

from snugllm.planner.buckets import extreme_shapes
from snugllm.planner.peak import PeakMemory
from snugllm.planner.planner import plan_memory
from snugllm.planner.tracer import Tracer
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.placement import Shard
from snugllm.spec.sizes import GIB, MIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100
from tests.support.published import FORMATS
from tests.support.tracing import meta_program, take_step


class Block(PeakMemory):
    """A tensor over 1 MiB takes the start of the smallest gap that holds it."""

    def __init__(self, size):
        super().__init__()
        self.size, self.taken, self.overflows = size, {}, []

    def _made(self, storage, size):
        if size <= MIB:
            return
        starts, ends = [0, *sorted(self.taken.values())], [*sorted(self.taken), self.size]
        if gaps := [(end - start, start) for start, end in zip(starts, ends, strict=True) if end - start >= size]:
            _, start = min(gaps)
            self.taken[start] = start + size
            weakref.finalize(storage, self.taken.pop, start)
        else:
            self.overflows.append(size)


@pytest.mark.parametrize(
    ("family", "weights", "gpu_experts", "leaves_gaps"),
    [
        ("glm4_moe", "fp8-channel", 0, True),
        ("glm4_moe", None, None, False),
        ("deepseek_v3", "fp8-block", 3, True),
        ("qwen3_moe", None, None, False),
        ("qwen3_5_moe", None, None, False),
        ("gpt_oss", "nvfp4", None, False),
        ("gemma4", None, None, True),
    ],
)
def test_no_step_overflows_the_reserved_block(family, weights, gpu_experts, leaves_gaps):
    changes = {"num_hidden_layers": 5, "max_position_embeddings": 32768, "quantization_config": FORMATS.get(weights)}
    model = spec_of(REAL_WIDTH[family], **changes, layer_types=None)
    plan = plan_memory("model", model, Machine(H100, 128 * GIB), Options(gpu_experts=gpu_experts))
    program = meta_program(plan.model, plan.limits, plan.target, Shard(plan.placement))
    workspace, gaps = plan.device.items["workspace"], plan.device.items["fragmentation_allowance"]

    def overflows(size, tokens):
        bucket = next(bucket for bucket in plan.buckets.mixed if bucket.tokens >= tokens)
        *_, shape = extreme_shapes(bucket)
        with Block(size) as block:
            take_step(program, Tracer(plan.target, keep_launches=False), bucket, shape._replace(scored=range(0)))
        return block.overflows

    assert bool(overflows(workspace, 8192)) == leaves_gaps
    assert not any(overflows(workspace + gaps, tokens) for tokens in (8192, 7960, 7000, 5555))
