"""Every kernel compiles and fits, and no step that the scheduler can send leaves the plan."""

import importlib
import pkgutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import JITFunction

from snugllm import kernels
from snugllm.kernels.sample import SampleWork
from snugllm.memory.arena import Arena
from snugllm.planner.peak import PeakMemory
from snugllm.planner.planner import make_plan
from snugllm.planner.shapes import graph_sizes
from snugllm.planner.trace import Tracer, trace_launches, trace_memory
from snugllm.program.program import Program
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import GIB
from snugllm.spec.step import StepShape
from tests.support.checkpoints import REAL_WIDTH, SMALL, spec_of
from tests.support.gpus import H100, RTX_4090

WIDE = spec_of(REAL_WIDTH["qwen3_moe"], mlp_only_layers=[0])  # with a dense layer, so that it has every kernel
AWKWARD = spec_of(SMALL["qwen3_moe"])


def plan(model, gpu, **options):
    return make_plan("model", model, Machine(gpu, 64 * GIB), Options(**options))


def all_kernels():
    """The Triton functions that can be launched: those that return nothing."""
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)]
    return {each.__name__.removeprefix("_") for each in functions if each.fn.__annotations__["return"] is None}


@pytest.mark.parametrize("gpu", [RTX_4090, H100], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(("model", "dtype"), [(WIDE, "bfloat16"), (AWKWARD, "float32")], ids=["wide", "awkward"])
def test_every_kernel_compiles_and_fits(gpu, model, dtype):
    made = plan(model, gpu, dtype=dtype)
    assert made.fits
    assert made.kernels_checked
    assert {launch.kernel for launch in made.launches.values()} == all_kernels()
    assert max(launch.shared_memory for launch in made.launches.values()) <= gpu.shared_memory


def test_a_cap_changes_only_the_tiles_that_exceed_it():
    free, capped = plan(WIDE, H100).launches, plan(WIDE, replace(H100, shared_memory=101376)).launches
    changed = {key for key in free if free[key] != capped[key]}
    assert changed == {key for key, launch in free.items() if launch.shared_memory > 101376} != set()
    assert max(launch.shared_memory for launch in capped.values()) <= 101376


def test_a_kernel_with_no_tile_that_fits_is_named():
    made = plan(AWKWARD, replace(H100, shared_memory=512), max_num_batched_tokens=1)
    assert not made.fits
    assert any("expert_product" in p.message and "limit is 512" in p.message for p in made.problems)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data(), seqs=st.integers(1, 600), spare=st.sampled_from([0, 1, 3, 61, 500, 4000]))
def test_any_step_is_within_the_traced_launches_and_peak(data, seqs, spare):
    limits = Limits(4096, seqs, seqs + spare, 4096)
    decodes = data.draw(st.integers(0, seqs))
    most_prefills = min(seqs - decodes, (limits.max_num_batched_tokens - decodes) // 2)
    prefills = data.draw(st.integers(0, most_prefills))
    if prefills:
        tokens = data.draw(st.integers(decodes + 2 * prefills, limits.max_num_batched_tokens))
        shape = StepShape(decodes, prefills, tokens)
    else:
        padded = min(size for size in graph_sizes(limits) if size >= decodes)
        shape = StepShape(padded, 0, padded)

    traced = trace_memory(WIDE, limits, H100)
    _, planned = trace_launches(WIDE, limits, H100, traced.lasting)
    program = Program(WIDE, limits, Arena(torch.device("meta"), traced.lasting))
    recorder = Tracer(H100, keep_launches=True)
    program.forward(recorder, shape)
    for key, launch in recorder.launcher.launches.items():
        assert list(launch.tiles) == list(planned[key].tiles)
        assert all(arg.data_ptr() % 16 == 0 for arg in launch.args if isinstance(arg, torch.Tensor))
        integers = {name for name, arg in zip(launch.kernel.arg_names, launch.args, strict=False) if type(arg) is int}
        assert integers <= set(launch.kernel.do_not_specialize)
    with PeakMemory() as memory:
        program.forward(Tracer(H100, keep_launches=False), shape)
    assert memory.peak <= (traced.step_peak if prefills else traced.decode_peak)
    with PeakMemory() as memory:
        program.sample(Tracer(H100, keep_launches=False), shape.spans, SampleWork())
    assert memory.peak <= traced.step_peak


def test_peak_follows_frees_and_ignores_views():
    with PeakMemory() as memory:
        first = torch.empty(1024, device="meta")
        view = first[:10].zero_()
        del first
        second = torch.empty(2048, device="meta")
        del view, second
        torch.empty(2560, device="meta")
    assert memory.peak == 4 * (1024 + 2048)
