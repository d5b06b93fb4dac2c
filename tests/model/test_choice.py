"""Who computes attention, as the planner decides it without a GPU."""

from dataclasses import replace

import pytest
import torch

from snugllm.model.libraries import flashinfer
from snugllm.planner import attention, planner
from snugllm.planner.planner import plan_memory, plan_with_working_libraries
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.batches import squares_by_reference
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, MI300X, RTX_4090
from tests.support.latent import by_reference, latent_error

GROUPED, LATENT = spec_of(REAL_WIDTH["qwen3_moe"]), spec_of(REAL_WIDTH["deepseek_v3"])
ODD_HEADS = spec_of(REAL_WIDTH["qwen3_moe"], head_dim=80)
WIDE_HEADS = spec_of(REAL_WIDTH["qwen3_moe"], head_dim=192)
B200 = find_gpu("b200")


@pytest.fixture(autouse=True)
def version(monkeypatch):
    """Of the FlashInfer that seems to be installed."""
    real, installed = flashinfer.metadata.version, {"flashinfer-python": f"{flashinfer.RELEASE}.post1"}
    monkeypatch.setattr(flashinfer.metadata, "version", lambda name: real(name) if "flash" not in name else seeming())

    def seeming():
        return installed["flashinfer-python"] or real("no-such-package")

    return lambda number: installed.update({"flashinfer-python": number})


def plan(model, gpu, **options):
    return plan_memory("model", model, Machine(gpu, 64 * GIB), Options(**options))


def chosen(made):
    return tuple(made.attention[phase].name for phase in ("decode", "prefill"))


@pytest.mark.parametrize(
    ("model", "gpu", "options", "expected"),
    [
        (GROUPED, H100, {}, ("triton", "flashinfer")),
        (LATENT, H100, {}, ("flashinfer", "flashinfer")),
        (LATENT, H100, {"tensor_parallel_size": 8}, ("triton", "flashinfer")),
        (LATENT, H100, {"kv_cache_dtype": "fp8"}, ("triton", "flashinfer")),
        (LATENT, H100, {"attention_backend": "triton"}, ("triton", "triton")),
        (LATENT, H100, {"attention_backend": "cudnn"}, ("triton", "cudnn")),
        (LATENT, replace(H100, shared_memory=101376), {}, ("triton", "triton")),
        (GROUPED, H100, {"dtype": "float32"}, ("triton", "triton")),
        (LATENT, B200, {"attention_backend": "cudnn"}, ("triton", "cudnn")),
        (GROUPED, RTX_4090, {}, ("triton", "triton")),
        (GROUPED, RTX_4090, {"attention_backend": "flashinfer"}, ("flashinfer", "flashinfer")),
        (GROUPED, MI300X, {}, ("triton", "triton")),
    ],
)
def test_each_phase_goes_to_the_fastest_that_covers_it(model, gpu, options, expected):
    assert chosen(plan(model, gpu, **options)) == expected


@pytest.mark.parametrize(
    ("model", "gpu", "options", "cause"),
    [
        (ODD_HEADS, H100, {"attention_backend": "flashinfer"}, "no kernel for keys 80"),
        (GROUPED, H100, {"attention_backend": "flashinfer", "kv_cache_dtype": "fp8"}, "fp8 cache"),
        (GROUPED, MI300X, {"attention_backend": "cudnn"}, "NVIDIA"),
        (LATENT, RTX_4090, {"attention_backend": "cudnn"}, "at most 128 wide on sm_89"),
        (WIDE_HEADS, B200, {"attention_backend": "cudnn"}, "at most 128 wide on sm_100"),
        (GROUPED, None, {"attention_backend": "cudnn"}, "needs a GPU"),
    ],
)
def test_a_named_backend_that_cannot_take_the_model_is_refused(model, gpu, options, cause):
    with pytest.raises(BadInputError, match=cause):
        plan(model, gpu, **options)


@pytest.mark.parametrize(("number", "cause"), [(None, "not installed"), ("0.6.180", "0.6.180 is installed")])
def test_a_missing_or_other_flashinfer_is_named(version, number, cause):
    version(number)
    assert cause in dict(plan(GROUPED, H100).attention["prefill"].passed_over)["flashinfer"]
    with pytest.raises(BadInputError, match=cause):
        plan(GROUPED, H100, attention_backend="flashinfer")


def test_a_library_has_its_memory_in_the_ledger():
    with_it, without = (plan(LATENT, H100, attention_backend=name) for name in ("flashinfer", "triton"))
    assert with_it.device.items.keys() - without.device.items.keys() == {"attention_workspace", "library_allowance"}
    assert with_it.host.total > without.host.total


def test_a_library_that_fails_to_build_is_found_by_the_planner(monkeypatch):
    def broken():
        raise RuntimeError("Ninja build failed. Ninja output:\n[1/6] nvcc\n/bin/sh: 1: nvcc: not found\n")

    monkeypatch.setattr(flashinfer, "_flashinfer", broken)
    monkeypatch.setattr(planner, "build_faults", lambda made, _: attention.build_faults(made, torch.device("cpu")))
    arguments = ("model", LATENT, Machine(H100, 64 * GIB, gpus=1))
    made = plan_with_working_libraries(*arguments, Options(max_num_batched_tokens=513))
    assert made.fits
    assert "flashinfer" not in chosen(made)
    assert any("flashinfer" in warning and "nvcc: not found" in warning for warning in made.warnings)
    with pytest.raises(BadInputError, match="nvcc: not found"):
        plan_with_working_libraries(*arguments, Options(attention_backend="flashinfer"))


@pytest.mark.parametrize("granule", [1, 32])
def test_the_reference_goes_on_from_squares_too(granule):
    spans, libraries = [(5, 3), (0, 64), (0, 17), (70, 32), (9, 171)], squares_by_reference(granule)
    assert (
        latent_error(by_reference, torch.float32, 2, (40, 10, 6, 18), spans, chunk_pages=3, libraries=libraries) < 1e-5
    )
