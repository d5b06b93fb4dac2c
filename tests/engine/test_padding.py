"""Steps that are padded to a GPU's buckets, and then run on the CPU."""

from dataclasses import replace
from itertools import count, pairwise

import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.model.libraries.chosen import MOST_ABSORBED_TOKENS, AttentionBackends
from snugllm.planner.trace import trace_memory
from snugllm.planner.tracer import Tracer
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload, Placement, Shard
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step
from tests.support.checkpoints import REAL_WIDTH, SMALL, save_random, spec_of
from tests.support.gpus import H100
from tests.support.parity import assert_matches, generate_with_logits, random_prompts
from tests.support.tracing import meta_program, without_flashinfer

LIMITS = Limits(40960, 256, 8192, 40960)
TRITON = without_flashinfer(H100)
WITH_FLASHINFER = replace(TRITON, unusable_libraries=())
IN_RAM = Offload(0, 100, 2**29)


def buckets_of(model, limits=LIMITS, offload=None):
    return trace_memory(model, limits, Placement(offload=offload), TRITON).buckets


def shape_of(*spans):
    """Each span has (cached, new) tokens."""
    ids = count()
    pages = [range(ceil_div(cached + new, PAGE_SIZE)) for cached, new in spans]
    both = zip(spans, pages, strict=True)
    return Step([Span(next(ids), 0, cached, [0] * new, own, Sampling(), True) for (cached, new), own in both]).shape


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    ("spans", "tokens", "has_graph"),
    [
        ([(9, 1)] * 5, 6, True),
        ([(0, 16)], 16, True),
        ([(9, 1)] * 16 + [(0, 8), (0, 9)], 64, True),
        ([(30000, 513)], 768, True),
        ([(9, 1)] * 255 + [(0, 2)], 384, True),
        ([(0, 8)] * 256, 2048, True),
        ([(9, 1), (0, 2048)], 2304, False),
        ([(0, 8000)], 8192, False),
    ],
)
def test_a_step_takes_the_smallest_bucket_with_room(family, spans, tokens, has_graph):
    buckets = buckets_of(spec_of(SMALL[family]))
    bucket = buckets.holding(shape_of(*spans))
    assert bucket.tokens == tokens
    assert (bucket in buckets.graphed) == has_graph


def test_large_steps_are_padded_by_an_eighth_at_most_and_have_few_buckets():
    buckets = buckets_of(spec_of(SMALL["qwen3_moe"]), Limits(40960, 256, 131072, 131072))
    sizes = [bucket.tokens for bucket in buckets.mixed if bucket.tokens >= 2048]
    assert all(larger <= smaller * 9 / 8 for smaller, larger in pairwise(sizes))
    assert len(sizes) < 50


def test_padding_never_makes_a_step_stream_its_experts():
    buckets = buckets_of(spec_of(SMALL["qwen3_moe"]), offload=IN_RAM)
    assert buckets.holding(shape_of((0, 70))).tokens == IN_RAM.stream_threshold - 1
    assert max(bucket.tokens for bucket in buckets.graphed) == 2048


@pytest.mark.parametrize(
    ("family", "target", "offload", "tokens", "cuts_a_layer", "other_cuts"),
    [
        ("qwen3_moe", TRITON, None, 2048, 0, 0),
        ("qwen3_moe", WITH_FLASHINFER, None, 512, 0, 0),
        ("qwen3_moe", WITH_FLASHINFER, None, 513, 1, 0),
        ("deepseek_v3", WITH_FLASHINFER, None, 64, 0, 0),
        ("deepseek_v3", TRITON, None, 65, 1, 0),
        ("qwen3_moe", TRITON, IN_RAM, 99, 0, 0),
        ("qwen3_moe", TRITON, IN_RAM, 100, 1, 1),
    ],
)
def test_only_the_hosts_work_cuts_a_graph(family, target, offload, tokens, cuts_a_layer, other_cuts):
    model = spec_of(REAL_WIDTH[family])
    placement = Placement(offload=offload)
    bucket = trace_memory(model, LIMITS, placement, target).buckets.holding(shape_of((0, tokens)))
    program = meta_program(model, LIMITS, target, Shard(placement))
    cuts = []
    program.forward(program.batch(Tracer(target, keep_launches=False), bucket, lambda work, *_: cuts.append(work)))
    assert len(cuts) == cuts_a_layer * len(model.layers) + other_cuts


@pytest.fixture
def padded_llm(tmp_path, request, monkeypatch):
    """Whatever no kernel writes holds NaN, as the rows of padding may on a GPU."""
    folder = save_random(SMALL[request.param], tmp_path, dtype=torch.bfloat16)
    options = {"max_num_batched_tokens": 96, "max_num_seqs": 8, "kv_cache_tokens": 2048, "max_model_len": 256}
    with LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=True, **options) as llm:
        monkeypatch.setattr(llm.engine.runner, "_bucket_for", buckets_of(llm.plan.model, llm.plan.limits).holding)
        monkeypatch.setattr(
            AttentionBackends,
            "needs_host",
            lambda _, bucket: bucket.has_prompts and bucket.tokens > MOST_ABSORBED_TOKENS,
        )
        torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
        yield llm
        torch.use_deterministic_algorithms(False)


each_family = pytest.mark.parametrize(
    "padded_llm", ["qwen3_moe", "deepseek_v3", "qwen3_window", "qwen3_5_moe", "gemma4"], indirect=True
)


@each_family
def test_padded_steps_match_transformers(padded_llm, tmp_path):
    for seed, lengths in enumerate(([2], [1, 20, 5], [30, 30, 1, 9, 2], [130, 3], [2] * 7)):
        prompts = random_prompts(lengths, padded_llm.plan.model.vocab_size, seed=seed)
        assert_matches(tmp_path, "float32", prompts, *generate_with_logits(padded_llm, prompts, new_tokens=3))


@each_family
def test_padding_changes_no_log_probability(padded_llm):
    def scores():
        padded_llm.engine.reset()
        prompts = [{"prompt_token_ids": each} for each in random_prompts([1, 9, 23], padded_llm.plan.model.vocab_size)]
        results = padded_llm.generate(
            prompts, SamplingParams(temperature=0, max_tokens=3, logprobs=0, prompt_logprobs=0)
        )
        places = [place for each in results for place in (*each.prompt_logprobs[1:], *each.outputs[0].logprobs)]
        return [score.logprob for place in places for score in place.values()]

    padded = scores()
    padded_llm.engine.runner._bucket_for = lambda shape: shape.exact_bucket
    assert len(padded) == 30 + 9
    assert padded == pytest.approx(scores(), abs=1e-4)
