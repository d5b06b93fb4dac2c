"""Steps that are padded to a graph's shape, as on a GPU, and then run on the CPU."""

from itertools import count

import pytest
import torch

from snugllm import LLM
from snugllm.planner.trace import trace_memory
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload, Placement
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step
from tests.support.checkpoints import SMALL, save_random, spec_of
from tests.support.gpus import H100
from tests.support.parity import assert_matches, generate_with_logits, random_prompts
from tests.support.tracing import without_flashinfer

LIMITS = Limits(40960, 256, 8192, 40960)


def graphs_of(model, limits=LIMITS, offload=None):
    return trace_memory(model, limits, Placement(offload=offload), without_flashinfer(H100), "both").graphs


def step(*spans, logprobs=None):
    """Of (cached, new) tokens each."""
    sampling, ids = Sampling(logprobs=logprobs), count()
    pages = [range(ceil_div(cached + new, PAGE_SIZE)) for cached, new in spans]
    return Step([Span(next(ids), 0, c, [0] * n, p, sampling, True) for (c, n), p in zip(spans, pages, strict=True)])


@pytest.mark.parametrize(
    ("family", "spans", "tokens"),
    [
        ("qwen3_moe", [(9, 1)] * 5, 6),
        ("qwen3_moe", [(0, 16)], 32),
        ("qwen3_moe", [(9, 1)] * 16 + [(0, 8), (0, 9)], 48),
        ("qwen3_moe", [(30000, 496)], 512),
        ("qwen3_moe", [(0, 497)], None),
        ("qwen3_moe", [(9, 1)] * 17 + [(0, 2)], None),
        ("qwen3_moe", [(0, 2)] * 5, None),
        ("deepseek_v3", [(30000, 1), (30000, 16), (900, 100)], 192),
        ("deepseek_v3", [(1024, 17)], None),
    ],
)
def test_a_step_takes_the_smallest_graph_with_room(family, spans, tokens):
    graph = graphs_of(spec_of(SMALL[family])).holding(step(*spans))
    assert (graph and graph.tokens) == tokens


def test_prompts_have_no_graph_with_scores_or_with_experts_in_host_memory():
    model = spec_of(SMALL["qwen3_moe"])
    assert graphs_of(model).holding(step((0, 9), logprobs=0)) is None
    assert graphs_of(model, offload=Offload(0, 100, 2**29)).mixed == ()


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_window"])
def test_padded_steps_match_transformers(tmp_path, family):
    folder = save_random(SMALL[family], tmp_path, dtype=torch.bfloat16)
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "kv_cache_tokens": 2048, "max_model_len": 256}
    with LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=True, **options) as llm:
        graphs, gaps = graphs_of(llm.plan.model, llm.plan.limits), set()

        def padded(step):
            if (graph := graphs.holding(step)) and graph.prefills:
                gaps.add(graph.decodes - step.shape.decodes)
                return graph
            return step.shape

        llm.engine.runner._padded = padded
        runs = []
        for lengths in ([2], [1, 20, 5], [30, 30, 1, 9], [70, 3]):
            prompts = random_prompts(lengths, llm.plan.model.vocab_size, seed=len(runs))
            runs.append((prompts, *generate_with_logits(llm, prompts, new_tokens=3)))
    assert len(gaps) > 2
    for run in runs:
        assert_matches(folder, "float32", *run)
