"""Expected speeds are held to the measurements from which their constants were taken."""

from dataclasses import replace

import pytest

from snugllm.engine.startup.advice import advise
from snugllm.engine.startup.forecast import Forecast
from snugllm.engine.startup.probe import suppose
from snugllm.planner.deployment import Deployment
from snugllm.spec.catalogue import arithmetic_of, find_gpu
from snugllm.spec.machine import Gpu
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.published import FORMATS


def qwen3(weights="bf16", context=40960):
    sizes = {"num_hidden_layers": 48, "max_position_embeddings": context}
    return spec_of(REAL_WIDTH["qwen3_moe"], **sizes, quantization_config=FORMATS[weights])


def forecast(model, gpu, **given):
    options = Options.parse(host_memory="128GiB", **given)
    return Forecast.of_memory("model", Deployment(model, suppose(gpu and find_gpu(gpu), options), options))


@pytest.mark.parametrize(
    ("weights", "decode", "first_token", "bound"),
    [
        ("bf16", 450, 0.0684, "GPU memory"),
        ("fp8-block", 591, 0.0779, "kernel launches"),
        ("int4", 634, 0.0815, "kernel launches"),
    ],
)
def test_a_model_on_an_h200(weights, decode, first_token, bound):
    speed = forecast(qwen3(weights), "h200").speed
    assert speed.decode == (pytest.approx(decode, rel=0.12), bound)
    assert speed.prefill == (pytest.approx(4096 / first_token, rel=0.12), "arithmetic")
    assert speed.host is None


def test_experts_in_ram_are_bound_by_it_and_by_the_bus():
    speed = forecast(qwen3(), "h100", gpu_experts=0, ram_bandwidth=97, bus_bandwidth=46).speed
    assert speed.decode == (pytest.approx(22.8, rel=0.05), "RAM")
    assert speed.prefill == (pytest.approx(4096 / 1.35, rel=0.05), "the bus")  # A step takes as long at any size.


@pytest.mark.parametrize(("context", "prompt"), [(8192, 4096), (4096, 4095), (1, 1)])
def test_the_predicted_prompt_leaves_room_for_an_answer(context, prompt):
    assert forecast(qwen3(), "h200", max_model_len=context).speed.prompt == prompt


def test_a_prompt_below_the_threshold_is_bound_by_the_cpu():
    assert forecast(qwen3(), "rtx-4090", stream_threshold=8192).speed.prefill.bound == "the CPU"


@pytest.mark.parametrize("gpu", ["rtx-4090", "h100", None])
def test_no_prediction_passes_the_ceiling(gpu):
    _, plan, speed = forecast(qwen3(), gpu, ram_bandwidth=50)
    assert speed.decode.tokens < (plan.decode_ceiling or 50e9 / plan.reads.device)


@pytest.mark.parametrize(
    ("arch", "multiprocessors", "bandwidth", "tflops"),
    [("sm_86", 68, 760, 59.5), ("sm_86", 28, 360, 25.5), ("sm_89", 46, 504, 58.3), ("sm_90", 114, 2000, 756)],
    ids=["rtx-3080", "rtx-3060", "rtx-4070", "h100-pcie"],
)
def test_a_card_without_a_figure_for_its_arithmetic_is_scaled_from_its_kin(arch, multiprocessors, bandwidth, tflops):
    card = Gpu("card", arch, 65536, multiprocessors, memory=GIB, free_memory=GIB, bandwidth=bandwidth * 10**9)
    assert arithmetic_of(card) == pytest.approx(tflops * 1e12, rel=0.15)
    assert arithmetic_of(replace(card, arch="gfx1100")) is None


def test_ranks_that_share_a_gpu_are_no_faster_than_one():
    one = forecast(qwen3(), "h200").speed
    two = forecast(qwen3(), "h200", tensor_parallel_size=2, ranks_per_gpu=2).speed
    assert two.decode.tokens <= one.decode.tokens
    assert two.prefill.tokens <= one.prefill.tokens


def test_a_node_has_only_the_speed_of_its_role():
    assert list(forecast(qwen3(), "h200", role="prefill").speed.of_role("prefill")) == ["prefill"]


def test_no_advice_buys_context_with_much_speed():
    present = forecast(qwen3(context=262144), "h100", gpu_memory="66GiB")
    assert present.plan.limits.max_model_len < 131072
    assert "--max-model-len 131072" not in [each.change for each in advise(present)]


def test_a_given_split_that_is_slow_gets_advice():
    assert advise(forecast(qwen3("int4"), "rtx-4090", gpu_experts=0))[0].change == "--gpu-experts left out"


def test_advice_has_the_figures_of_the_plan_that_follows_it():
    present = forecast(qwen3(), "rtx-4090")
    first, second = advise(present)
    assert (first.change, second.change) == ("A checkpoint in 4 bits", "--quantization fp8")
    assert first.forecast.plan.placement.offload is None
    assert second.forecast.speed == forecast(qwen3(), "rtx-4090", quantization="fp8").speed
    assert second.forecast.speed.decode.tokens > 1.5 * present.speed.decode.tokens


def test_a_short_context_gets_advice_and_a_roomy_plan_none():
    tight = forecast(qwen3("int4", context=262144), "rtx-4090")
    advice = {each.change: each.forecast.plan.limits.max_model_len for each in advise(tight)}
    assert advice["--kv-cache-dtype fp8"] >= 1.9 * tight.plan.limits.max_model_len
    assert not advise(forecast(qwen3(), "h200"))
