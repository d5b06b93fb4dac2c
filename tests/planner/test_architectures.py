"""Every kernel and format compiles and fits on every architecture, at published widths."""

from dataclasses import replace

import pytest

from snugllm.checkpoint.source import find_model
from snugllm.models import read_model
from snugllm.planner.planner import make_plan
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.gpus import EACH_ARCHITECTURE
from tests.support.published import FORMATS, save_config

# Each architecture once, and each format. `make test-matrix` runs the rest.
SAMPLE = {
    ("sm_80", "GLM-4.7", "fp8-channel", "fp8"),
    ("sm_86", "GLM-4.7", "awq", "auto"),
    ("sm_89", "GLM-4.7", "fp8-channel", "auto"),
    ("sm_90", "GLM-4.7", "int4", "fp8"),
    ("sm_100", "GLM-4.7", "bf16", "auto"),
    ("sm_120", "Kimi-K2", "int4-experts", "fp8"),
    ("gfx942", "Kimi-K2", "fp8-block", "fp8"),
    ("gfx950", "GLM-4.7", "bf16", "fp8"),
}


def cases():
    for gpu in EACH_ARCHITECTURE:
        for model in ("GLM-4.7", "Kimi-K2"):
            for weights in FORMATS:
                for cache in ("auto", "fp8"):
                    case = (gpu.arch, model, weights, cache)
                    marks = [] if case in SAMPLE else [pytest.mark.matrix]
                    yield pytest.param(gpu, *case[1:], id="-".join(case), marks=marks)


@pytest.mark.parametrize(("gpu", "model", "weights", "cache"), list(cases()))
def test_kernels_compile_and_fit(tmp_path, gpu, model, weights, cache):
    spec = read_model(find_model(str(save_config(tmp_path, model, weights))).config(None))
    roomy = Machine(replace(gpu, memory=200 * GIB, free_memory=200 * GIB), 64 * GIB)
    plan = make_plan(model, spec, roomy, Options(kv_cache_dtype=cache))
    assert plan.problems == ()
    assert plan.kernels_checked
    assert plan.limits.max_num_batched_tokens == 8192
    assert max(launch.shared_memory for launch in plan.launches.values()) <= gpu.shared_memory
    native_fp8 = any(launch.kernel == "quantise_rows" for launch in plan.launches.values())
    assert native_fp8 == (weights.startswith("fp8") and gpu.arch not in ("sm_80", "sm_86"))
