import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from snugllm import LLM
from snugllm.cli.bench.profile import share_out
from snugllm.engine.startup.probe import suppose
from snugllm.engine.startup.sequence import Startup
from snugllm.kernels.roofline import Roofline
from snugllm.planner.floors import Demands
from snugllm.planner.planner import plan_memory
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, SMALL, save_random
from tests.support.drafters import save_pair

QUICK = ("--device", "cpu", "--prompt-tokens", 40, "--decode-from", 1, "--steps", 24, "--repeats", 1)


def test_json_has_both_phases_with_their_floors_and_shares(command, small_moe):
    status, out, _ = command("bench", small_moe, *QUICK, "--batch", 2, "--json")
    result = json.loads(out)
    assert (status, result["device"], result["prefill"]["tokens"], result["decode"]["tokens"]) == (0, "CPU", 40, 2)
    for phase in (result["prefill"], result["decode"]):
        assert 0 < phase["floor_seconds"] < phase["seconds"]
        assert "FusedExperts" in phase["shares"]
        assert sum(phase["shares"].values()) == pytest.approx(1)
    assert "PrefillAttention" in result["prefill"]["shares"].keys() - result["decode"]["shares"].keys()


def test_text_fits_80_columns_and_the_prompt_fits_the_context(command, small_moe):
    status, out, _ = command("bench", small_moe, "--device", "cpu", "--max-model-len", 100)
    assert status == 0
    assert "Prefill of 99 tokens" in out
    assert out.count("of the floor") == 2
    assert max(map(len, out.splitlines()[1:])) <= 80


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--max-model-len", 40], "--max-model-len"),
        (["--batch", 3, "--max-num-seqs", 2], "--max-num-seqs"),
        (["--batch", 4, "--max-model-len", 64, "--kv-cache-tokens", 64], "--kv-cache-tokens"),
    ],
    ids=str,
)
def test_work_beyond_the_plan_is_refused(command, small_moe, flags, fix):
    status, out, err = command("bench", small_moe, *QUICK, *flags)
    assert (status, out) == (2, "")
    assert f"raise {fix}" in err


def test_the_floor_counts_what_transformers_computes_and_holds(small_moe):
    model = AutoModelForCausalLM.from_pretrained(small_moe, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model.model(torch.tensor([[1]]))
    with LLM(small_moe, device="cpu", skip_tokenizer_init=True) as llm:
        demands = Demands.of(llm.plan)
    ones = Roofline(bandwidth=1, arithmetic=1)
    assert demands.prefill(ones, 1).bounds["arithmetic"] == pytest.approx(counter.get_total_flops(), rel=0.01)
    # A large batch reads every weight but the embeddings.
    held = sum(each.nbytes for each in (*model.model.layers.parameters(), model.lm_head.weight))
    assert demands.decode(ones, batch=1000, context=0).bounds["memory"] == pytest.approx(held, rel=0.01)


def test_the_floor_of_decode_reads_and_writes_each_requests_recurrent_state(tmp_path):
    config = SMALL["qwen3_5"]
    with LLM(save_random(config, tmp_path), device="cpu", skip_tokenizer_init=True) as llm:
        demands = Demands.of(llm.plan)
    ones = Roofline(bandwidth=1, arithmetic=1)
    one, three = (demands.decode(ones, batch=batch, context=0).bounds["memory"] for batch in (1, 3))
    state = 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    assert three - one == 2 * 2 * state


def test_experts_in_ram_bound_decode_as_the_plan_says_and_prefill_by_the_bus(tmp_path):
    REAL_WIDTH["granitemoe"].save_pretrained(tmp_path)
    options = Options(gpu_experts=0, host_memory=64 * GIB)
    model = Startup(tmp_path, Options(device="cpu")).plan.model
    plan = plan_memory("granite", model, suppose(find_gpu("rtx-4090"), options), options)
    demands, roofline = (
        Demands.of(plan),
        Roofline(plan.gpu.bandwidth, 1e15),
    )
    decode, prefill = demands.decode(roofline, batch=1, context=0), demands.prefill(roofline, 2048)
    assert (decode.bound, 1 / decode.seconds) == ("RAM", pytest.approx(plan.decode_ceiling))
    assert (prefill.bound, prefill.seconds * plan.speeds.bus) == (
        "bus",
        pytest.approx(plan.host.items["experts"], 0.01),
    )


def test_overlapping_kernels_share_their_time_under_short_names():
    long = "void at::native::(anonymous namespace)::reduce_kernel<512, at::Sum<float>>(at::Sum<float>)"
    spans = [("_product", 0, 4), (long, 1, 6), ("_product", 10, 11), ("Memcpy HtoD (Pinned -> Device)", 11, 12)]
    assert share_out(spans) == {"product": 5, "reduce_kernel": 2, "Memcpy HtoD": 1}


def test_drafts_are_counted(command, tmp_path):
    drafter = json.dumps(save_pair("mtp", "glm4_moe", tmp_path))
    status, out, _ = command("bench", tmp_path, *QUICK, "--speculative-config", drafter)
    assert status == 0
    assert re.search(r"\d+ of [1-9]\d* drafts were accepted", out)
