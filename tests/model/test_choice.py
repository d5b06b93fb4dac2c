"""Who computes attention, as the planner decides it without a GPU."""

from dataclasses import replace

import pytest
import torch

from snugllm.engine.startup import libraries, planning
from snugllm.engine.startup.probe import suppose
from snugllm.model.libraries import flashinfer
from snugllm.planner.planner import plan_memory
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.batches import ragged_by_reference
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, MI300X, RTX_4090
from tests.support.latent import by_reference, latent_error

GROUPED, LATENT = spec_of(REAL_WIDTH["qwen3_moe"]), spec_of(REAL_WIDTH["deepseek_v3"])
ODD_HEADS = spec_of(REAL_WIDTH["qwen3_moe"], head_dim=80)
WIDE_HEADS = spec_of(REAL_WIDTH["qwen3_moe"], head_dim=192)
B200 = find_gpu("b200")


def plan(model, gpu, **options):
    return plan_memory("model", model, Machine(gpu, 64 * GIB, absent_libraries=()), Options(**options))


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
def test_each_phase_goes_where_the_docs_say(model, gpu, options, expected):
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
def test_a_missing_or_other_flashinfer_is_named(monkeypatch, number, cause):
    real = flashinfer.metadata.version
    monkeypatch.setattr(flashinfer.metadata, "version", lambda _: number or real("no-such-package"))
    machine = suppose(H100, Options(host_memory=64 * GIB))
    monkeypatch.undo()
    made = plan_memory("model", GROUPED, machine, Options())
    assert cause in dict(made.attention["prefill"].passed_over)["flashinfer"]
    with pytest.raises(BadInputError, match=cause):
        plan_memory("model", GROUPED, machine, Options(attention_backend="flashinfer"))


@pytest.mark.parametrize("backend", ["auto", "flashinfer"])
def test_full_layers_keep_their_library_beside_layers_with_a_window(backend):
    made = plan(spec_of(REAL_WIDTH["qwen3_window"]), H100, attention_backend=backend)
    prefills = {"window" in case: each.name for case, each in made.backends.items() if each.phase == "prefill"}
    assert prefills == {True: "triton", False: "flashinfer"}


@pytest.mark.parametrize(
    ("family", "backend", "cause"),
    [
        ("gpt_oss", "flashinfer", "sinks"),
        ("gpt_oss", "cudnn", "sinks"),
        ("gemma4", "flashinfer", "512 wide"),
        ("gemma4", "cudnn", "at most 256 wide"),
    ],
)
def test_no_library_gets_sinks_or_heads_of_512(family, backend, cause):
    model = spec_of(REAL_WIDTH[family])
    assert {each.name for each in plan(model, H100).backends.values() if each.phase} == {"triton"}
    with pytest.raises(BadInputError, match=cause):
        plan(model, H100, attention_backend=backend)


def test_a_library_has_its_memory_in_the_ledger():
    with_it, without = (plan(LATENT, H100, attention_backend=name) for name in ("flashinfer", "triton"))
    assert with_it.device.items.keys() - without.device.items.keys() == {"attention_workspace", "library_allowance"}
    assert with_it.host.total > without.host.total


def test_a_library_that_fails_to_build_is_found_by_the_planner(monkeypatch):
    def broken():
        raise RuntimeError("Ninja build failed. Ninja output:\n[1/6] nvcc\n/bin/sh: 1: nvcc: not found\n")

    monkeypatch.setattr(flashinfer, "_flashinfer", broken)
    monkeypatch.setattr(planning, "try_libraries", lambda made, _: libraries.try_libraries(made, torch.device("cpu")))
    machine = Machine(H100, 64 * GIB, gpus=1, absent_libraries=())

    def checked(options):
        return planning.with_working_kernels(plan_memory("model", LATENT, machine, options), LATENT, machine, options)

    made = checked(Options(max_num_batched_tokens=513))
    assert made.fits
    assert "flashinfer" not in chosen(made)
    assert any("flashinfer" in warning and "nvcc: not found" in warning for warning in made.warnings)
    with pytest.raises(BadInputError, match="nvcc: not found"):
        checked(Options(attention_backend="flashinfer"))


@pytest.mark.parametrize("multiple", [1, 32])
def test_the_reference_goes_on_from_a_ragged_part_too(multiple):
    spans = [(5, 3), (0, 64), (0, 17), (70, 32), (9, 171)]
    options = {"chunk_pages": 3, "libraries": ragged_by_reference(multiple)}
    assert latent_error(by_reference, torch.float32, 2, (40, 10, 6, 18), spans, **options) < 1e-5
