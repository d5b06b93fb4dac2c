from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from snugllm import BadInputError, DoesNotFitError
from snugllm.planner.planner import plan_memory
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB, MIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, RTX_4090
from tests.support.tracing import make_plan

CPU = Machine(None, 64 * GIB)
QWEN3_30B = spec_of(REAL_WIDTH["qwen3_moe"], num_hidden_layers=48, max_position_embeddings=40960)
GRANITE_1B = spec_of(REAL_WIDTH["granitemoe"], num_hidden_layers=24, max_position_embeddings=131072)


def plan(model, machine, **options):
    return make_plan("model", model, machine, Options.parse(**options))


def limits(model, machine, **options):
    return plan_memory("model", model, machine, Options.parse(**options)).limits


@pytest.mark.parametrize("family", REAL_WIDTH)
def test_weights_are_as_many_as_transformers_has(family):
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(REAL_WIDTH[family]).named_parameters())
    # Convolutions are held in float32, and the gate of a shared expert is padded to 8 rows of its router.
    widths = {"conv1d": 4, "shared_expert_gate": 16}
    size = sum(each.numel() * widths.get(name.split(".")[-2], 2) for name, each in parameters.items())
    assert plan(spec_of(REAL_WIDTH[family]), CPU).device.items["weights"] == pytest.approx(size, abs=4096)


def test_the_pool_gets_the_rest_of_the_gpu():
    made = plan(QWEN3_30B, Machine(H100, 64 * GIB))
    assert made.fits
    assert made.limits.max_model_len == 40960
    assert made.device.capacity == int(0.95 * H100.memory)
    assert made.device.items["kv_cache"] == made.limits.kv_cache_tokens * 48 * 2 * 4 * 128 * 2
    assert 0 <= made.device.spare < 2 * MIB


def test_memory_that_others_hold_is_not_planned():
    busy = replace(H100, free_memory=40 * GIB)
    assert plan(QWEN3_30B, Machine(busy, 64 * GIB), gpu_experts=128).device.capacity == 40 * GIB


def test_steps_shrink_before_the_context_does():
    def chosen(gib):
        return limits(QWEN3_30B, Machine(replace(H100, free_memory=int(gib * GIB)), 64 * GIB), gpu_experts=128)

    sweep = [chosen(gib) for gib in (62, 60, 59.6, 59.3, 59.1, 58.7, 58.3)]
    useful = {each.max_num_batched_tokens for each in sweep if each.max_model_len >= 8192}
    cramped = {each.max_num_batched_tokens for each in sweep if each.max_model_len < 8192}
    assert max(useful) == 8192 > min(useful)
    assert cramped == {128}


@pytest.mark.parametrize("mib", range(3400, 6400, 250))
def test_limits_left_open_fit_whenever_the_smallest_do(mib):
    machine = Machine(None, mib * MIB)
    smallest = plan(GRANITE_1B, machine, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=128)
    assert plan(GRANITE_1B, machine).fits == smallest.fits


def test_the_cpu_pool_is_sized_by_need():
    assert limits(GRANITE_1B, CPU, max_model_len=1000, max_num_seqs=3).kv_cache_tokens == 3 * 1008
    assert plan(GRANITE_1B, CPU).device.items["kv_cache"] <= 2 * GIB
    assert limits(GRANITE_1B, CPU, max_model_len=131072).kv_cache_tokens == 131072


def test_given_options_are_obeyed():
    given = {"max_model_len": 700, "max_num_seqs": 5, "max_num_batched_tokens": 33, "kv_cache_tokens": 8000}
    assert limits(GRANITE_1B, CPU, **given) == Limits(**given)
    assert limits(GRANITE_1B, CPU, kv_cache_tokens=100).max_model_len == 100
    assert limits(GRANITE_1B, CPU, max_num_batched_tokens=3).max_num_seqs == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 200000}, "max_position_embeddings.*131072"),
        ({"max_model_len": 1000, "kv_cache_tokens": 500}, "--kv-cache-tokens"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "--max-num-batched-tokens"),
        ({"kv_cache_tokens": 10**12}, "the most that Snug supports"),
    ],
)
def test_options_that_cannot_be_obeyed_are_refused(options, cause):
    with pytest.raises(BadInputError, match=cause):
        limits(GRANITE_1B, CPU, **options)


def test_too_large_a_model_is_refused_with_a_fix_that_works():
    refused = plan(QWEN3_30B, Machine(None, 24 * GIB))
    with pytest.raises(DoesNotFitError, match=r"weights 56\.9 GiB.* 24\.0 GiB is usable.\n  It would fit with"):
        refused.require_fit()
    assert not refused.kernels_checked
    assert plan(QWEN3_30B, Machine(None, 24 * GIB - refused.device.spare)).fits


def test_too_little_ram_to_load_onto_a_gpu_is_refused():
    (problem,) = plan(GRANITE_1B, Machine(RTX_4090, 100 * MIB)).problems
    assert problem.message.startswith("Host memory")


def test_a_shortened_context_is_announced():
    (warning,) = plan(GRANITE_1B, CPU).warnings
    assert "131,072" in warning
