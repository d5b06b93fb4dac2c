"""Every kernel and format compiles and fits on every architecture, at published widths."""

from dataclasses import replace

import pytest

from snugllm.checkpoint.source import find_model
from snugllm.models import read_model
from snugllm.planner.planner import make_plan
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.trace import trace_launches, trace_memory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import GIB
from tests.support.gpus import EACH_ARCHITECTURE
from tests.support.published import FORMATS, save_config

# For each architecture, the kernels that are most its own, or that other engines overflow on it.
SAMPLE = {
    "sm_80": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["expert_product", "decode_attention", "rope_and_cache"]),
    "sm_86": ("Kimi-K2", "awq", "float8_e4m3fn", ["head_product", "absorbed_attention"]),
    "sm_89": ("GLM-4.7", "fp8-channel", "bfloat16", ["expert_product"]),
    "sm_90": ("Kimi-K2", "int4", "bfloat16", ["dense_product"]),
    "sm_100": ("Kimi-K2", "fp8-block", "bfloat16", ["expert_product", "expanded_attention"]),
    "sm_120": ("Kimi-K2", "int4-experts", "float8_e4m3fn", ["expanded_attention", "absorbed_attention"]),
    "gfx942": ("Kimi-K2", "fp8-block", "float8_e4m3fn", ["quantise_rows", "expert_product"]),
    "gfx950": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["quantise_rows", "decode_attention"]),
}

pytestmark = pytest.mark.parametrize("gpu", EACH_ARCHITECTURE, ids=lambda gpu: gpu.arch)


def read(folder, model, weights):
    return read_model(find_model(str(save_config(folder, model, weights))).config(None))


def test_a_sample_of_launches_fits(tmp_path, gpu):
    """Each kernel's last launch, which is of the largest steps."""
    model, weights, cache, kernels = SAMPLE[gpu.arch]
    spec, limits = replace(read(tmp_path, model, weights), cache_dtype=cache), Limits(8192, 256, 8192, 8192)
    _, launches = trace_launches(spec, limits, gpu, trace_memory(spec, limits, gpu).lasting)
    last = {launch.name: launch for launch in launches.values()}
    planned, problems = choose_tiles({name: last[name] for name in kernels}, gpu)
    assert (list(planned), problems) == (kernels, [])
    assert ("quantise_rows" in last) == (weights.startswith("fp8") and gpu.arch not in ("sm_80", "sm_86"))


@pytest.mark.matrix
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("model", ["GLM-4.7", "Kimi-K2"])
def test_every_launch_fits(tmp_path, gpu, model, weights, cache):
    roomy = Machine(replace(gpu, memory=200 * GIB, free_memory=200 * GIB), 64 * GIB)
    plan = make_plan(model, read(tmp_path, model, weights), roomy, Options(kv_cache_dtype=cache))
    assert plan.problems == ()
    assert plan.kernels_checked
    assert plan.limits.max_num_batched_tokens == 8192
    assert max(launch.shared_memory for launch in plan.launches.values()) <= gpu.shared_memory
