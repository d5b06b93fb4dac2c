"""Ranks, roles, offloading and fixes. None of this compiles a kernel."""

import re
from dataclasses import replace

import pytest

from snugllm import BadInputError
from snugllm.engine.startup.probe import suppose
from snugllm.planner.floors import Demands
from snugllm.planner.planner import plan_memory
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.machine import Machine, Speeds
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB, MIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, RTX_4090
from tests.support.published import FORMATS

_QWEN = {"num_hidden_layers": 48, "max_position_embeddings": 40960}
QWEN3_30B = spec_of(REAL_WIDTH["qwen3_moe"], **_QWEN)
QWEN3_30B_FP8 = spec_of(REAL_WIDTH["qwen3_moe"], **_QWEN, quantization_config=FORMATS["fp8-block"])
DEEPSEEK = spec_of(REAL_WIDTH["deepseek_v3"], num_hidden_layers=8, max_position_embeddings=32768)
EXPERT = 48 * 3 * 2048 * 768 * 2  # one of each layer


def plan(model, gpu=H100, ram=128, **options):
    return plan_memory("model", model, Machine(gpu, int(ram * GIB)), Options.parse(**options))


def test_experts_move_out_unasked_and_each_is_held_once():
    made = plan(QWEN3_30B, RTX_4090, ram=60)
    assert made.fits
    assert made.host.items["experts"] == (128 - made.gpu_experts) * EXPERT
    assert made.device.items["weights"] + made.host.items["experts"] == plan(QWEN3_30B).device.items["weights"]
    assert 0 <= made.device.spare < 2 * EXPERT
    assert made.limits.kv_cache_tokens == made.limits.max_model_len == 40960
    assert 0 < made.device.items["streaming"] <= GIB
    assert f"{128 - made.gpu_experts} of each layer's 128 routed experts" in made.warnings[0]
    assert made.decode_ceiling == pytest.approx(100e9 / (made.host.items["experts"] * 8 / 128))


def test_with_ram_to_spare_the_gpus_experts_are_a_cache():
    once, cached = plan(QWEN3_30B, RTX_4090, ram=60), plan(QWEN3_30B, RTX_4090)
    assert (once.caches_experts, cached.caches_experts) == (False, True)
    assert cached.host.items["experts"] == 128 * EXPERT
    assert (cached.gpu_experts, cached.reads) == (once.gpu_experts, once.reads)
    assert cached.placement.offload.fetch_cost == 100 / 25
    assert Demands.of(cached).token_flops == pytest.approx(Demands.of(once).token_flops)
    assert not plan(QWEN3_30B, RTX_4090, gpu_experts=20).caches_experts


def test_a_driver_that_pins_little_gets_neither_cache():
    machine = Machine(RTX_4090, 128 * GIB, pins_memory=False)
    made = plan_memory("model", QWEN3_30B, machine, Options())
    assert (made.fits, made.caches_experts, made.host.items["prefix_cache"]) == (True, False, 0)
    with pytest.raises(BadInputError, match="pinned memory"):
        plan_memory("model", QWEN3_30B, machine, Options(host_cache=GIB))


@pytest.mark.parametrize(
    ("weights", "memory", "least", "most"),
    [("bf16", 24, 131072, 131072), ("fp8-block", 24, 45056, 81920), ("bf16", 9, 8192, 32768)],
)
def test_a_long_context_may_put_a_quarter_more_experts_in_ram(weights, memory, least, most):
    sizes = _QWEN | {"max_position_embeddings": 262144}
    model = spec_of(REAL_WIDTH["qwen3_moe"], **sizes, quantization_config=FORMATS[weights])
    card = replace(RTX_4090, memory=memory * GIB, free_memory=memory * GIB)
    made = plan(model, card)
    assert least <= made.limits.max_model_len == made.limits.kv_cache_tokens <= most
    if least > 32768:
        short = plan(model, card, kv_cache_tokens=32768)
        assert 128 - made.gpu_experts <= 1.25 * (128 - short.gpu_experts) + 1
        displaced = int(re.search(r"about (\d+) more", " ".join(made.warnings))[1])
        assert displaced == pytest.approx(short.gpu_experts - made.gpu_experts, abs=1)


def test_a_long_context_takes_none_of_the_last_ram():
    model = spec_of(REAL_WIDTH["qwen3_moe"], **_QWEN | {"max_position_embeddings": 262144})
    assert plan(model, RTX_4090, ram=48).limits.max_model_len == 32768
    roomier = plan(model, RTX_4090, ram=54, host_cache=0)
    assert roomier.limits.max_model_len > 32768
    assert roomier.host.spare > 4 * GIB - EXPERT


def test_with_little_ram_the_pool_gives_way_to_experts():
    roomy, tight = plan(QWEN3_30B, RTX_4090), plan(QWEN3_30B, RTX_4090, ram=43)
    assert tight.fits
    assert tight.gpu_experts > roomy.gpu_experts
    assert 8192 <= tight.limits.kv_cache_tokens < roomy.limits.kv_cache_tokens


def test_a_given_split_is_obeyed_and_the_pool_gets_the_rest():
    made = plan(QWEN3_30B, RTX_4090, gpu_experts=0)
    assert (made.gpu_experts, made.host.items["experts"]) == (0, 128 * EXPERT)
    assert 0 <= made.device.spare < 2 * MIB
    assert not plan(QWEN3_30B, RTX_4090, gpu_experts=128).fits


def test_unified_memory_offloads_nothing_and_has_a_node_for_each_rank():
    spark = find_gpu("dgx-spark")
    assert not plan(QWEN3_30B, spark, ram=48).fits
    made = plan(QWEN3_30B, spark, ram=48, tensor_parallel_size=2)
    assert (made.fits, made.placement.nodes, made.gpu_experts) == (True, 2, 128)


def test_a_real_and_a_described_unified_machine_get_the_same_80_percent():
    spark = find_gpu("dgx-spark")
    described = suppose(spark, Options())
    idle = Machine(spark, spark.memory - 4 * GIB, gpus=1)
    for machine in (described, idle):
        assert plan_memory("model", QWEN3_30B, machine, Options()).device.capacity == int(0.8 * spark.memory)
    assert plan(QWEN3_30B, spark, ram=80).device.capacity == 76 * GIB


@pytest.mark.parametrize("total", [64, 120])
def test_too_little_unified_memory_is_named_with_amounts_that_work(total):
    gpu = replace(find_gpu("dgx-spark"), memory=total * GIB, free_memory=total * GIB)
    (problem,) = plan(QWEN3_30B, gpu, ram=48).problems
    free, larger = re.search(r"(\d+) GiB of free unified memory(?: in a total of (\d+) GiB)?", problem.fix).groups()
    assert bool(larger) == (total == 64)
    memory = int(larger or total) * GIB
    assert plan(QWEN3_30B, replace(gpu, memory=memory, free_memory=memory), ram=int(free)).fits


def test_nccl_is_allowed_the_most_that_it_is_reported_to_take():
    assert plan(QWEN3_30B, tensor_parallel_size=2).device.items["collectives_allowance"] >= 1.6 * GIB


@pytest.mark.parametrize(
    ("ranks", "kv_heads", "whole_experts"), [(2, 2, False), (3, 2, False), (4, 1, True), (8, 1, True), (12, 1, True)]
)
def test_ranks_share_the_weights_and_repeat_kv_heads(ranks, kv_heads, whole_experts):
    """The experts' width is six blocks."""
    made, alone = plan(QWEN3_30B_FP8, tensor_parallel_size=ranks, kv_cache_tokens=1024), plan(QWEN3_30B_FP8)
    assert (made.fits, made.placement.whole_experts, made.placement.nodes) == (True, whole_experts, 1 + (ranks > 8))
    assert 1 <= made.device.items["weights"] * ranks / alone.device.items["weights"] < 1.1
    assert made.device.items["kv_cache"] == 1024 * 48 * 2 * kv_heads * 128 * 2


def test_a_node_holds_the_experts_of_its_own_ranks():
    def hosted(nodes):
        return plan(QWEN3_30B, tensor_parallel_size=4, nnodes=nodes, gpu_experts=28).host.items["experts"]

    assert (hosted(1), hosted(2)) == (100 * EXPERT, 50 * EXPERT)


def test_each_rank_maps_and_pins_only_its_own_experts():
    made = plan(QWEN3_30B, tensor_parallel_size=4, gpu_experts=28)
    assert [budget["experts"] for budget in made.budgets] == [25 * EXPERT] * 4


def test_a_decode_node_gives_its_workspace_to_the_pool():
    prefill, decode = (plan(DEEPSEEK, role=role, max_num_seqs=64) for role in ("prefill", "decode"))
    saved = prefill.device.items["workspace"] - decode.device.items["workspace"]
    assert saved > GIB
    assert decode.device.items["kv_cache"] - prefill.device.items["kv_cache"] > saved


def test_a_probed_machine_needs_a_gpu_for_each_rank():
    made = plan_memory("model", DEEPSEEK, Machine(H100, 128 * GIB, gpus=1), Options(tensor_parallel_size=2))
    assert [problem.message for problem in made.problems] == ["Each node needs 2 GPUs, and this one has 1."]


def test_each_fix_that_is_named_works():
    options = {"max_model_len": 40960, "gpu_experts": 128}
    gpu = replace(H100, memory=65 * GIB)
    (problem,) = plan(QWEN3_30B, gpu, **options).problems
    assert re.match(r"GPU memory is [\d.]+ MiB short", problem.message)
    flags = dict(re.findall(r"--([\w-]+) (\w+)", problem.fix))
    assert list(flags) == ["kv-cache-dtype", "max-model-len", "gpu-experts", "tensor-parallel-size"]
    for flag, value in flags.items():
        value = int(value) if value.isdigit() else {"left": None}.get(value, value)
        assert plan(QWEN3_30B, gpu, **options | {flag.replace("-", "_"): value}).fits
    memory = int(re.search(r"(\d+) GiB of free GPU memory", problem.fix)[1]) * GIB
    assert plan(QWEN3_30B, replace(gpu, memory=memory), **options).fits


def test_too_little_ram_is_named_with_an_amount_that_works():
    (problem,) = plan(QWEN3_30B, RTX_4090, ram=16).problems
    assert problem.message.startswith("Host memory")
    assert "fp8" not in problem.fix
    made = plan(QWEN3_30B, RTX_4090, ram=int(re.search(r"(\d+) GiB of usable RAM", problem.fix)[1]))
    assert made.fits
    assert made.limits.max_model_len >= 8192


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu_experts": 129}, "a layer's routed experts"),
        ({"tensor_parallel_size": 5000}, "1024 ranks"),
        ({"tensor_parallel_size": 2, "nnodes": 3}, "a rank on each"),
        ({"gpu": None, "gpu_experts": 4}, "would run on the CPU"),
    ],
)
def test_nonsense_is_refused(options, cause):
    with pytest.raises(BadInputError, match=cause):
        plan(QWEN3_30B, **options)


def test_the_threshold_follows_the_hosts_speeds():
    def threshold(bus=25e9, arithmetic=0.5e12):
        speeds = Speeds(bus=bus, ram=100e9, arithmetic=arithmetic, measured=True)
        made = plan_memory("model", QWEN3_30B, Machine(RTX_4090, 128 * GIB, speeds=speeds), Options(gpu_experts=0))
        assert made.speeds == speeds
        return made.placement.offload.stream_threshold

    # An expert takes 377 us to copy, 94 us to read and 9.4 us a token. So it is even at 30 tokens, or 480 a step.
    assert threshold() == 256
    assert threshold(arithmetic=2e12) == 1024
    assert threshold(bus=50e9) == 128


@pytest.mark.parametrize(("threshold", "slow"), [(64, True), (400, False), (4096, True), (10**6, True)])
def test_a_slow_threshold_is_obeyed_with_a_warning(threshold, slow):
    made = plan(QWEN3_30B, RTX_4090, gpu_experts=0, stream_threshold=threshold)
    assert made.placement.offload.stream_threshold == threshold
    assert any("Snug would choose 256" in warning for warning in made.warnings) == slow


def test_placement_follows_the_routing_unless_a_count_is_given():
    assert plan(QWEN3_30B, RTX_4090).placement.offload.follows_routing
    assert not plan(QWEN3_30B, RTX_4090, gpu_experts=8).placement.offload.follows_routing
