"""The runtime refuses what the plan lacks."""

from dataclasses import replace

import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.kernels.activation import GatedActivation
from snugllm.model.memory.arena import Arena
from snugllm.planner.plan import PlannedBackend
from snugllm.spec.errors import OffPlanError


@pytest.fixture(scope="module")
def plan(small_moe):
    with LLM(small_moe, device="cpu", skip_tokenizer_init=True, max_model_len=16) as llm:
        return llm.plan


@pytest.mark.parametrize("slots", [1, 200])
def test_a_cpu_plan_covers_steps_of_every_size(small_moe, slots):
    limits = {"max_model_len": 256, "max_num_batched_tokens": 256, "kv_cache_tokens": 512}
    with LLM(small_moe, device="cpu", skip_tokenizer_init=True, max_num_seqs=slots, **limits) as llm:
        for length in (3, 20, 200):
            (result,) = llm.generate([{"prompt_token_ids": [length] * length}], SamplingParams(max_tokens=1))
            assert len(result.outputs[0].token_ids) == 1


def test_an_unplanned_operation_does_not_run(plan):
    with pytest.raises(OffPlanError, match="GatedActivation"):
        Dispatcher(replace(plan, backends={}))(GatedActivation(torch.ones(1, 2)))


def test_an_unplanned_launch_does_not_run(plan):
    with pytest.raises(OffPlanError, match="gated_activation"):
        Dispatcher(replace(plan, backends={"GatedActivation": PlannedBackend("triton", ())}))(
            GatedActivation(torch.ones(1, 2))
        )


def test_memory_beyond_the_ledger_is_not_given():
    arena = Arena(torch.device("cpu"), {"weights": 1024})
    arena.take("weights", (256,), torch.float32)
    for line in ("weights", "other"):
        with pytest.raises(OffPlanError, match=line):
            arena.take(line, (1,), torch.float32)
