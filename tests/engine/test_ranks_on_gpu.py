"""As much of several GPUs as one can show."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from snugllm import LLM
from snugllm.engine.ranks import groups
from snugllm.engine.ranks.membership import LeadingRank
from snugllm.engine.ranks.rendezvous import open_store
from snugllm.engine.startup import planning
from snugllm.spec.sizes import format_size
from snugllm.system.site import ALONE, LOOPBACK
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import assert_matches, exercise, relative_error
from tests.support.tracing import make_plan

pytestmark = pytest.mark.gpu

OPTIONS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}
OFFLOADED = {"gpu_experts": 4, "stream_threshold": 20}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("glm4_moe", {}, id="grouped"),
        pytest.param("deepseek_v3", OFFLOADED, id="latent-offloaded"),
        pytest.param("minimax_m2", {}, id="norm-across-heads"),
        pytest.param("qwen3_window", {}, id="window"),
        pytest.param("qwen3_5_moe", {}, id="delta-rule"),
        pytest.param("gemma4", {}, id="gemma4"),
        pytest.param("kimi_k31", OFFLOADED, id="k31"),
        pytest.param("glm_moe_dsa", {}, id="sparse"),
        pytest.param("deepseek_v4", OFFLOADED, id="compressed"),
        pytest.param("glm5_next", {}, id="pooled"),
        pytest.param("qwen4_exp", {}, id="n-grams"),
    ],
)
def test_two_ranks_that_share_the_card_match_one(tmp_path, family, options):
    save_random(SMALL[family], tmp_path)
    with LLM(tmp_path, device="cuda", tensor_parallel_size=2, ranks_per_gpu=2, **OPTIONS, **options) as llm:
        prompts, answers, logits = exercise(llm, [1, 40], new_tokens=4)
    assert len(set(llm.plan.rank_launches)) == 2
    with LLM(tmp_path, device="cuda", **OPTIONS, **options) as alone:
        _, expected, expected_logits = exercise(alone, [1, 40], new_tokens=4)
    print(f"Two ranks differ from one by {relative_error(logits, expected_logits):.1e}")
    assert answers == expected
    assert_matches(tmp_path, "float32", prompts, answers, logits)


def nccl_alone():
    free, start = torch.cuda.mem_get_info()[0], time.monotonic()
    group = groups.NcclGroup(open_store(ALONE, LOOPBACK)[0], ALONE, LOOPBACK)
    taken = format_size(free - torch.cuda.mem_get_info()[0])
    print(f"NCCL {torch.cuda.nccl.version()} took {taken} and {time.monotonic() - start:.1f} s for one rank")
    return group


def test_an_nccl_collective_replays_inside_a_decode_graph(tmp_path, monkeypatch):
    """This runs the first of two ranks alone. One rank's sum would launch nothing, so NCCL is told to halve it."""

    def first_of_two(plan, model, machine, options):
        return make_plan(
            plan.name, model, replace(machine, gpus=machine.gpus and 2), replace(options, tensor_parallel_size=2)
        )

    def connect(ranks, plan):
        if plan.gpu:
            ranks.group = nccl_alone()
            ranks.group._sum_options.reduceOp = torch.distributed._make_nccl_premul_sum(0.5)
        else:
            idle = dict.fromkeys(("broadcast", "watch", "abort"), lambda *_: None)
            ranks.group = SimpleNamespace(sum=lambda part: part.mul_(0.5), **idle)

    monkeypatch.setattr(planning, "with_working_kernels", first_of_two)
    monkeypatch.setattr(LeadingRank, "connect", connect)
    save_random(SMALL["glm4_moe"], tmp_path)
    with LLM(tmp_path, device="cpu", **OPTIONS) as llm:
        _, expected, expected_logits = exercise(llm, [1, 40], new_tokens=8)
    with LLM(tmp_path, device="cuda", **OPTIONS) as llm:
        _, answers, logits = exercise(llm, [1, 40], new_tokens=8)
        print(f"{llm.engine.runner.replays} graphs were replayed")
        assert llm.engine.runner.replays >= 14
    assert answers == expected
    assert max(map(relative_error, logits, expected_logits)) < 1e-4


def test_a_collective_that_the_device_never_reaches_is_reported(monkeypatch):
    monkeypatch.setattr(groups, "_PATIENCE", 0)
    group, failed, tokens = nccl_alone(), threading.Event(), torch.zeros(4, device="cuda")
    group.broadcast(tokens)
    group.watch(lambda _: failed.set())
    torch.cuda._sleep(4 * 10**9)  # cycles
    group.broadcast(tokens)
    try:
        assert failed.wait(10)
    finally:
        torch.cuda.synchronize()
        group.abort()
