"""No step that the scheduler can send leaves the plan, whoever computes its attention."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm.kernels.backend import Target
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.batch import at_once
from snugllm.model.drafters.mtp import MtpSpec
from snugllm.planner.peak import PeakMemory
from snugllm.planner.trace import trace_launches, trace_memory
from snugllm.planner.tracer import Tracer
from snugllm.spec.limits import Limits
from snugllm.spec.placement import UNSHARDED, Offload, Placement, Shard
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step
from tests.support import kimi_k3
from tests.support.checkpoints import REAL_WIDTH, SMALL, spec_of
from tests.support.gpus import H100
from tests.support.published import FORMATS
from tests.support.tracing import meta_program, take_step

GROUPED = spec_of(REAL_WIDTH["qwen3_moe"], mlp_only_layers=[0])  # with a dense layer
LATENT = spec_of(REAL_WIDTH["deepseek_v2"], quantization_config=FORMATS["fp8-block"])
DEEPSEEK_V3 = spec_of(REAL_WIDTH["deepseek_v3"], quantization_config=FORMATS["fp8-block"])
INT4 = spec_of(REAL_WIDTH["qwen3_moe"], quantization_config=FORMATS["int4"])
NARROW = spec_of(REAL_WIDTH["llama"], vocab_size=2048)  # Attention's scratch is much of its peak.
KIMI_K31 = kimi_k3.KimiK3Config(
    **kimi_k3.linear_attention(2), dsa_config={"dsa_layers": [2]}, attn_res_block_size=1, num_experts=32
)
OFFLOADED = Shard(Placement(offload=Offload(0, 100, 2**29)))
THIRD_RANK = Shard(Placement(3, block=128, whole_experts=True, offload=Offload(9, 3, 2**26)), rank=2)

TRITON = Target(H100, attention_backend="triton")
AUTO = Target(H100)
FLASHINFER = Target(H100, attention_backend="flashinfer")
FLASHINFER_FA2 = replace(FLASHINFER, gpu=replace(H100, shared_memory=101376))
CUDNN = Target(H100, attention_backend="cudnn")


def span(tokens, cached=0, scored=False):
    pages = range(ceil_div(cached + tokens, PAGE_SIZE))
    return Span(0, 0, cached, range(tokens), pages, Sampling(), True, None, range(scored))


def unaligned(launch):
    return {name for name, arg in launch.args.items() if isinstance(arg, torch.Tensor) and arg.data_ptr() % 16}


class Planned:
    """What the planner traces for these limits, and a program to run steps on."""

    def __init__(self, model, limits, target, shard=UNSHARDED):
        trace = trace_memory(model, limits, shard.placement, target)
        self.target = target
        self.buckets = trace.buckets
        self.memory = trace.ranks[shard.rank]
        rehearsed = trace.buckets.largest_of_each_class  # Warm-up runs only these, so they must reach every launch.
        self.backends, launches = trace_launches(model, limits, shard, target, rehearsed, self.memory.lasting)
        self.tiles = {key: list(launch.tiles) for key, launch in launches.items()}
        self.unaligned = {key: unaligned(launch) for key, launch in launches.items()}
        self.program = meta_program(model, limits, target, shard, self.memory.lasting)

    def assert_holds(self, spans, drafts=0):
        step = Step(sorted(spans, key=lambda span: len(span.tokens)), drafts=drafts)
        shape = step.shape
        bucket = self.buckets.holding(shape)
        assert shape.spans <= bucket.rows
        assert shape.prefills <= bucket.most_prefills
        tracer = Tracer(self.target, keep_launches=True)
        take_step(self.program, tracer, bucket, shape)
        assert tracer.backends.keys() <= self.backends.keys()
        for key, launch in tracer.launcher.launches.items():
            assert list(launch.tiles) == self.tiles.get(key), f"{key} is not as planned"
            assert unaligned(launch) == self.unaligned[key] <= {"decays"}  # Those lie right behind a few betas.
            assert all(isinstance(arg, torch.Tensor | int | float | None) for arg in launch.args.values())
            uneven = {name for name, arg in launch.args.items() if type(arg) is int and arg % 16}
            assert uneven <= set(launch.kernel.do_not_specialize)
        tracer = Tracer(self.target, keep_launches=False)
        with PeakMemory() as memory:
            take_step(self.program, tracer, bucket, shape)
        assert memory.peak <= self.memory.step_peak
        assert memory.largest <= self.memory.largest_tensor
        if bucket in self.buckets.graphed:
            with PeakMemory() as memory:
                self.program.rehearse(self.program.batch(tracer, bucket, at_once()))
            assert memory.peak <= self.memory.graph_peak
        with PeakMemory() as memory:
            self.program.sampler.sample(tracer, bucket, shape.spans, SampleWork())
            self.program.sampler.score(tracer, bucket, shape.spans)
        assert memory.peak <= self.memory.step_peak


@st.composite
def steps(draw, limits):
    """The spans of a step that the scheduler could send. Some steps end just past a size where launches change."""
    edges = st.builds(
        int.__add__, st.sampled_from([4, 16, 64, 128, 256, 512, 1024, 2048]), st.sampled_from([0, 1, 5, 64])
    )
    budget = min(limits.max_num_batched_tokens, draw(st.just(limits.max_num_batched_tokens) | edges))
    spans = []
    for most in draw(st.lists(st.sampled_from([1, 16, 40, budget]), min_size=1, max_size=3)):
        tokens = draw(st.just(most) | st.integers(1, most))
        cached = draw(st.just(0) | st.integers(0, limits.max_model_len))
        scored = draw(st.booleans())
        for _ in range(draw(st.integers(1, 3) | st.just(limits.max_num_seqs) | st.integers(1, limits.max_num_seqs))):
            taken = min(tokens, budget, limits.max_model_len)
            if taken and len(spans) < limits.max_num_seqs:
                spans.append(span(taken, min(cached, limits.max_model_len - taken), scored))
                budget -= taken
    return spans


CASES = {
    "grouped": (GROUPED, TRITON, UNSHARDED),
    "latent": (LATENT, TRITON, UNSHARDED),
    "offloaded": (GROUPED, TRITON, OFFLOADED),
    "one-of-three-ranks": (LATENT, TRITON, THIRD_RANK),
    "grouped-flashinfer-by-default": (NARROW, AUTO, UNSHARDED),
    "grouped-flashinfer-named": (GROUPED, FLASHINFER_FA2, UNSHARDED),
    "grouped-cudnn": (GROUPED, CUDNN, OFFLOADED),
    "latent-flashinfer-by-default": (DEEPSEEK_V3, AUTO, UNSHARDED),
    "latent-flashinfer-named": (LATENT, FLASHINFER, THIRD_RANK),
    "latent-cudnn": (LATENT, CUDNN, UNSHARDED),
    "window-beside-flashinfer": (spec_of(REAL_WIDTH["qwen3_window"]), AUTO, UNSHARDED),
    "sparse": (spec_of(REAL_WIDTH["glm_moe_dsa"]), AUTO, THIRD_RANK),
    "kimi-k31": (spec_of(KIMI_K31), TRITON, OFFLOADED),
    "int4": (INT4, TRITON, UNSHARDED),
    "norm-across-ranks": (spec_of(REAL_WIDTH["minimax_m2"]), TRITON, THIRD_RANK),
}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(data=st.data(), seqs=st.integers(1, 600), spare=st.sampled_from([4000, 500, 61, 3, 1, 0]))
def test_any_step_is_within_the_traced_launches_and_peak(case, data, seqs, spare):
    model, target, shard = CASES[case]
    limits = Limits(4096, seqs, seqs + spare, 4096)
    planned = Planned(model, limits, target, shard)
    for _ in range(5):
        planned.assert_holds(data.draw(steps(limits)))


@pytest.mark.parametrize(("family", "shard"), [("qwen3_5_moe", UNSHARDED), ("glm_moe_dsa", THIRD_RANK)])
def test_any_step_with_drafts_is_within_the_traced_launches_and_peak(family, shard):
    model = spec_of(REAL_WIDTH[family], num_nextn_predict_layers=1)
    limits = Limits(4096, 70, 300, 4096, drafts=2)
    planned = Planned(replace(model, drafter=MtpSpec(mtp=model.mtp)), limits, AUTO, shard)
    for rows, drafts in [(1, 1), (2, 2), (43, 2), (64, 1), (70, 2), (70, 0)]:
        planned.assert_holds([span(1, cached=9)] * rows, drafts)
    planned.assert_holds([span(1), span(200, cached=50)])


@pytest.mark.parametrize("budget", [258, 300, 321, 8192])
def test_short_spans_beyond_those_that_a_library_takes_are_planned(budget):
    planned = Planned(DEEPSEEK_V3, Limits(4096, 256, budget, 4096), AUTO)
    for tokens in (256, 257, 260, 261, 17 * 16, 320, 321, 513, 530):
        if tokens <= budget:
            planned.assert_holds([span(end - start) for start, end in pairwise([*range(0, tokens, 16), tokens])])


@pytest.mark.parametrize("slots", [3, 4, 9])
def test_the_fewest_decodes_are_planned_where_more_take_large_matrices_to_cublas(slots):
    planned = Planned(GROUPED, Limits(4096, slots, 64, 4096), TRITON)
    for rows in range(1, slots + 1):
        planned.assert_holds([span(1, cached=9)] * rows)


def test_a_step_that_triton_takes_is_planned_where_larger_ones_go_to_a_library():
    planned = Planned(NARROW, Limits(4096, 1, 513, 4096), AUTO)
    planned.assert_holds([span(512)])


@pytest.mark.parametrize("model", [GROUPED, INT4], ids=["plain", "int4"])
def test_a_step_that_splits_its_matmuls_is_planned_where_larger_ones_go_to_cublas(model):
    planned = Planned(replace(model, vocab_size=64), Limits(4096, 1, 130, 4096), TRITON)
    for tokens in (8, 64, 128, 129):
        planned.assert_holds([span(tokens)])


def test_every_step_of_up_to_2048_tokens_has_a_graph_beside_any_number_of_decodes():
    buckets = Planned(GROUPED, Limits(4096, 256, 8192, 4096), TRITON, OFFLOADED).buckets
    for decodes in (0, 1, 17, 255):
        for tokens in (2, 17, 497, 513, 2048 - decodes):
            shape = Step([span(1)] * decodes + [span(tokens, scored=True)]).shape
            bucket = buckets.holding(shape)
            assert bucket in buckets.graphed
            assert bucket.tokens - shape.tokens < 256


@pytest.mark.parametrize(
    ("model", "target", "shard", "most_uncut"),
    [
        (GROUPED, TRITON, UNSHARDED, 8192),
        (GROUPED, AUTO, UNSHARDED, 512),
        (LATENT, TRITON, UNSHARDED, 64),
        (GROUPED, TRITON, OFFLOADED, 99),
    ],
    ids=["triton", "a-library", "expanded-latents", "streamed-experts"],
)
def test_only_work_that_needs_the_host_cuts_a_graph(model, target, shard, most_uncut):
    planned = Planned(model, Limits(4096, 8, 2048, 4096), target, shard)
    program = planned.program
    for bucket in planned.buckets:
        on_host = Mock()
        program.forward(program.batch(Tracer(target, keep_launches=False), bucket, on_host))
        assert on_host.called == (bucket.has_prompts and bucket.tokens > most_uncut)


@pytest.mark.parametrize("shard", [UNSHARDED, OFFLOADED], ids=["resident", "offloaded"])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe", "gpt_oss", "gemma4"])
def test_steps_of_models_with_states_are_planned_from_a_single_token_up(family, shard):
    """torch gives the views of a single token strides of their own, and a kernel's strides are in its key."""
    planned = Planned(
        spec_of(REAL_WIDTH[family]), Limits(4096, 8, 1024, 4096, has_states=True, snapshots=2), AUTO, shard
    )
    for lengths in ([1], [1, 1, 1], [2], [1, 40], [1, 600]):
        planned.assert_holds([span(tokens, cached=64) for tokens in lengths])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_heads_of_awkward_widths_give_a_key_one_binary(family, ranks):
    """Their views start anywhere, and Triton compiles a kernel for the alignment of its tensors."""
    planned = Planned(spec_of(SMALL[family]), Limits(64, 2, 16, 64), TRITON, Shard(Placement(ranks), ranks - 1))
    tracer = Tracer(TRITON, keep_launches=False)
    tracer.launcher = Mock(gpu=H100)
    shape = Step([span(1), span(9)]).shape
    take_step(planned.program, tracer, planned.buckets.holding(shape), shape)
    launches = [call.args[0] for call in tracer.launcher.call_args_list]
    assert any(map(unaligned, launches))
    assert all(unaligned(launch) == planned.unaligned[launch.key] for launch in launches)
