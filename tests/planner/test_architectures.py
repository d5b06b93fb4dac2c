"""Every kernel and format compiles and fits on every architecture, at published widths."""

from dataclasses import replace

import pytest

from snugllm.checkpoint.source import find_model
from snugllm.model.families import read_model
from snugllm.planner.tiles import choose_tiles
from snugllm.spec.limits import Limits
from tests.support.gpus import EACH_ARCHITECTURE
from tests.support.published import FORMATS, save_config
from tests.support.tracing import launches_within

# For each architecture, the kernels that are most its own, or that other engines overflow on it.
SAMPLE = {
    "sm_80": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["expert_gemm", "decode_attention", "rope_and_cache"]),
    "sm_86": ("Kimi-K2", "awq", "float8_e4m3fn", ["head_gemm", "absorbed_attention"]),
    "sm_89": ("GLM-4.7", "fp8-channel", "bfloat16", ["expert_gemm"]),
    "sm_90": ("Kimi-K2", "int4", "bfloat16", ["dense_gemm"]),
    "sm_100": ("Kimi-K2", "fp8-block", "bfloat16", ["expert_gemm", "expanded_attention"]),
    "sm_120": ("Kimi-K2", "int4-experts", "float8_e4m3fn", ["expanded_attention", "absorbed_attention"]),
    "gfx942": ("Kimi-K2", "fp8-block", "float8_e4m3fn", ["quantise_rows", "expert_gemm", "down_gemv"]),
    "gfx950": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["quantise_rows", "decode_attention", "pick_token"]),
}

pytestmark = pytest.mark.parametrize("gpu", EACH_ARCHITECTURE, ids=lambda gpu: gpu.arch)


def launches_of(folder, gpu, model, weights, cache):
    spec = replace(read_model(find_model(str(save_config(folder, model, weights))).config(None)), cache_dtype=cache)
    limits = Limits(8192, 256, 8192, 8192)
    return launches_within(spec, limits, gpu).values()


def test_a_sample_of_launches_fits(tmp_path, gpu):
    """A kernel's last launch is of the largest steps."""
    model, weights, cache, kernels = SAMPLE[gpu.arch]
    last = {launch.name: launch for launch in launches_of(tmp_path, gpu, model, weights, cache)}
    planned, problems = choose_tiles({name: last[name] for name in kernels}, gpu, winners={})
    assert (list(planned), problems) == (kernels, [])
    assert ("quantise_rows" in last) == (weights.startswith("fp8") and gpu.arch not in ("sm_80", "sm_86"))


@pytest.mark.matrix
@pytest.mark.parametrize("weights", [name for name in FORMATS if name != "int4-experts"])
@pytest.mark.parametrize("model", ["GLM-4.7", "Kimi-K2"])
def test_every_kernel_fits_in_every_size_class(tmp_path, gpu, model, weights):
    """Of the dense products, which differ only in their matrix's sides, the first stands for all."""
    launches = {}
    for cache in ("bfloat16", "float8_e4m3fn"):
        for launch in launches_of(tmp_path, gpu, model, weights, cache):
            launches.setdefault(launch.size_label if launch.name == "dense_gemm" else launch.key, launch)
    planned, problems = choose_tiles(launches, gpu, winners={})
    assert problems == []
    assert max(launch.shared_memory for launch in planned.values()) <= gpu.shared_memory
