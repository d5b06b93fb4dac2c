"""Every kernel compiles and fits, and no step that the scheduler can send leaves the plan."""

import importlib
import pkgutil
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import JITFunction

from snugllm import kernels
from snugllm.kernels.sample import SampleWork
from snugllm.memory.arena import Arena
from snugllm.planner.graphs import plan_graphs
from snugllm.planner.peak import PeakMemory
from snugllm.planner.planner import make_plan
from snugllm.planner.trace import Tracer, trace_launches, trace_memory
from snugllm.program.program import Program
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload, Placement, Shard
from snugllm.spec.plan import Limits
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import GIB
from snugllm.spec.step import PAGE_SIZE, Span, Step
from tests.support.checkpoints import REAL_WIDTH, SMALL, spec_of
from tests.support.gpus import H100, RTX_4090
from tests.support.published import FORMATS

WIDE = spec_of(REAL_WIDTH["qwen3_moe"], mlp_only_layers=[0])  # with a dense layer
AWKWARD = spec_of(SMALL["qwen3_moe"])
LATENT = spec_of(REAL_WIDTH["deepseek_v2"], quantization_config=FORMATS["fp8-block"])
NARROW_LATENT = spec_of(REAL_WIDTH["deepseek_v2"], num_hidden_layers=1, qk_nope_head_dim=64)


def plan(model, gpu, **options):
    return make_plan("model", model, Machine(gpu, 64 * GIB), Options(**options))


def all_kernels():
    """The Triton functions that no other one calls."""
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)]
    calls = set(re.findall(r"(?<!def )\b(\w+)\(", "".join(each.src for each in functions)))
    return {each.__name__.removeprefix("_") for each in functions if each.__name__ not in calls}


@pytest.mark.parametrize("gpu", [RTX_4090, H100], ids=lambda gpu: gpu.arch)
def test_every_kernel_compiles_and_fits(gpu):
    plans = [
        plan(WIDE, gpu),
        plan(WIDE, gpu, gpu_experts=0, max_num_batched_tokens=1),
        plan(LATENT, gpu, max_num_batched_tokens=32),
        plan(AWKWARD, gpu, dtype="float32", max_num_batched_tokens=4),
        plan(NARROW_LATENT, gpu, attention_backend="cudnn", max_num_batched_tokens=1024),
    ]
    assert all(made.fits and made.kernels_checked for made in plans)
    launches = [launch for made in plans for launch in made.launches.values()]
    assert {launch.kernel for launch in launches} == all_kernels()
    assert max(launch.shared_memory for launch in launches) <= gpu.shared_memory


def test_with_no_experts_on_the_gpu_and_no_streaming_no_expert_kernel_is_launched():
    launches = plan(WIDE, H100, gpu_experts=0, max_num_batched_tokens=1).launches.values()
    assert not {"gated_vector", "expert_product"} & {launch.kernel for launch in launches}


def test_launches_overlap_only_where_the_gpu_can():
    def overlapping(gpu):
        return {launch.kernel for launch in plan(WIDE, gpu).launches.values() if launch.tile.get("launch_pdl")}

    assert overlapping(RTX_4090) == set()
    assert overlapping(H100) >= {"add_rms_norm", "dense_vector", "route", "gated_vector", "summed_vectors"}


def test_a_cap_changes_only_the_tiles_that_exceed_it():
    free, capped = plan(WIDE, H100).launches, plan(WIDE, replace(H100, shared_memory=101376)).launches
    changed = {key for key in free if free[key] != capped[key]}
    assert changed == {key for key, launch in free.items() if launch.shared_memory > 101376} != set()
    assert max(launch.shared_memory for launch in capped.values()) <= 101376


def test_a_kernel_with_no_tile_that_fits_is_named():
    made = plan(AWKWARD, replace(H100, shared_memory=512), max_num_batched_tokens=5)
    assert not made.fits
    assert any("expert_product" in p.message and "limit is 512" in p.message for p in made.problems)


def any_shape(data, limits, graphs):
    """Of a step that the scheduler could send, as the runner pads it."""
    spans, budget = [], limits.max_num_batched_tokens
    for most in data.draw(st.lists(st.sampled_from([1, 16, 40, budget]), min_size=1, max_size=3)):
        tokens, cached = data.draw(st.integers(1, most)), data.draw(st.just(0) | st.integers(0, 4096))
        scored = data.draw(st.booleans())
        for _ in range(data.draw(st.integers(1, 3) | st.integers(1, limits.max_num_seqs))):
            if len(spans) < limits.max_num_seqs and (taken := min(tokens, budget, limits.max_model_len)):
                pages = -(-min(cached + taken, limits.max_model_len) // PAGE_SIZE)
                spans.append(Span(0, 0, cached, range(taken), range(pages), Sampling(), True, None, range(scored)))
                budget -= taken
    step = Step(sorted(spans, key=lambda span: len(span.tokens)))
    return graphs.holding(step) or step.shape


@pytest.mark.parametrize(
    ("model", "shard"),
    [
        (WIDE, Shard()),
        (LATENT, Shard()),
        (WIDE, Shard(Placement(offload=Offload(0, 100, 2**29)))),
        (LATENT, Shard(Placement(3, block=128, whole_experts=True, offload=Offload(9, 3, 2**26)), rank=2)),
    ],
    ids=["grouped", "latent", "offloaded", "one-of-three-ranks"],
)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(data=st.data(), seqs=st.integers(1, 600), spare=st.sampled_from([0, 1, 3, 61, 500, 4000]))
def test_any_step_is_within_the_traced_launches_and_peak(model, shard, data, seqs, spare):
    limits = Limits(4096, seqs, seqs + spare, 4096)
    graphs = plan_graphs(model, limits, shard.placement, H100, "both")
    shape = any_shape(data, limits, graphs)
    traced = trace_memory(model, limits, H100, shard, graphs.mixed[-1:])
    _, planned = trace_launches(model, limits, H100, [shard])
    program = Program(model, limits, Arena(torch.device("meta"), traced.lasting), shard)
    recorder = Tracer(H100, keep_launches=True)
    program.forward(recorder, shape)
    for key, launch in recorder.launcher.launches.items():
        assert list(launch.tiles) == list(planned[key].tiles)
        assert all(arg.data_ptr() % 16 == 0 for arg in launch.args if isinstance(arg, torch.Tensor))
        integers = {name for name, arg in zip(launch.kernel.arg_names, launch.args, strict=False) if type(arg) is int}
        assert integers <= set(launch.kernel.do_not_specialize)
    with PeakMemory() as memory:
        program.forward(Tracer(H100, keep_launches=False), shape)
    assert memory.peak <= (traced.graph_peak if shape in graphs.shapes else traced.step_peak)
    with PeakMemory() as memory:
        tracer = Tracer(H100, keep_launches=False)
        program.score(tracer, program.sample(tracer, shape.spans, SampleWork()))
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
