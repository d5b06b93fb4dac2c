"""Sliding windows, Gemma 4 and MiniMax-M2 against transformers, in each way that the engine may compute a request."""

from dataclasses import replace

import pytest
import torch

from snugllm import LLM, BadInputError, SamplingParams
from snugllm.planner.planner import plan_memory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, SMALL, changed, save_random, spec_of
from tests.support.gpus import H100, RTX_4090
from tests.support.parity import assert_matches, exercise, generate, generate_with_logits, random_prompts

NEW = ["gemma4", "minimax_m2", "mixtral_window", "qwen3_window"]
ON_CPU = {"device": "cpu", "skip_tokenizer_init": True}
MIXTRAL = spec_of(
    REAL_WIDTH["mixtral"],
    num_hidden_layers=32,
    num_local_experts=2,
    max_position_embeddings=131072,
    sliding_window=4096,
)


@pytest.fixture(scope="module", params=NEW)
def folder(request, tmp_path_factory):
    return save_random(SMALL[request.param], tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("step", [512, 7], ids=["whole", "in-chunks"])
def test_fresh_and_cached_prompts_match_transformers(folder, step):
    with LLM(folder, **ON_CPU, max_num_batched_tokens=step, max_num_seqs=4, max_model_len=256) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 19, 75], new_tokens=24))


@pytest.mark.parametrize("snapshots", [0, 1, 8])
def test_preempted_requests_match_transformers(folder, snapshots):
    options = {"kv_cache_tokens": 128, "max_num_batched_tokens": 40, "max_num_seqs": 3, "max_snapshots": snapshots}
    prompts = random_prompts([40, 35, 20], vocab_size=211)
    with LLM(folder, **ON_CPU, **options) as llm:
        answers, logits = generate_with_logits(llm, prompts, new_tokens=45)
        assert llm.counters.preemptions > 0
    assert_matches(folder, "float32", prompts, answers, logits)


@pytest.mark.parametrize(
    "config",
    [
        changed("qwen2", use_sliding_window=True, sliding_window=16, max_window_layers=1, layer_types=None),
        changed("qwen3_moe", use_sliding_window=True, sliding_window=9),
        changed("mixtral", hidden_act="gelu_pytorch_tanh"),
        changed("llama", hidden_act="gelu_pytorch_tanh"),
    ],
    ids=["qwen2-window", "qwen3_moe-window", "experts-gelu", "dense-gelu"],
)
def test_other_configs_match_transformers(tmp_path, config):
    with LLM(save_random(config, tmp_path), **ON_CPU, max_num_batched_tokens=24, max_model_len=256) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [3, 40], new_tokens=3))


def test_a_conversation_computes_little_more_than_each_turn(tmp_path):
    params = SamplingParams(max_tokens=5, ignore_eos=True)
    with LLM(save_random(SMALL["qwen3_window"], tmp_path), **ON_CPU, max_model_len=512, max_snapshots=2) as llm:
        conversation = []
        for turn in random_prompts([60, 30, 33, 48, 7], vocab_size=211):
            before = llm.counters
            conversation += turn
            (answer,) = generate(llm, [conversation], params)
            computed = len(conversation) - (llm.counters.cached_tokens - before.cached_tokens)
            assert computed <= len(turn) + len(answer) + 23
            conversation += answer


def test_a_window_that_holds_the_context_is_kept_in_pages(tmp_path):
    save_random(changed("mixtral", sliding_window=128), tmp_path)
    with LLM(tmp_path, **ON_CPU, max_model_len=128) as llm:
        assert not llm.plan.limits.has_states
        assert_matches(tmp_path, "float32", *exercise(llm, [40], new_tokens=3))


def plan(model, gpu=H100, **options):
    return plan_memory("model", model, Machine(gpu, 64 * GIB), Options(**options))


@pytest.mark.parametrize("gpu", [H100, None], ids=["gpu", "cpu"])
def test_a_windows_memory_does_not_grow_with_the_context(gpu):
    limits = {"max_num_seqs": 4, "max_snapshots": 2, "max_num_batched_tokens": 512}
    short, long = (plan(MIXTRAL, gpu, max_model_len=context, **limits).device.items for context in (8192, 131072))
    ring = 4096 * 32 * 2 * 8 * 128 * 2
    assert (long["states"], long["snapshots"], long["kv_cache"]) == (4 * ring, 2 * ring, 0)
    assert {line for line in long if long[line] != short[line]} <= {"tables", "staging"}


def test_only_full_layers_have_pages():
    model = spec_of(REAL_WIDTH["qwen3_window"])
    items = plan(model, max_num_seqs=2, max_snapshots=3, kv_cache_tokens=4096).device.items
    token = 2 * 8 * 128 * 2
    assert (items["kv_cache"], items["states"], items["snapshots"]) == (4096 * token, 2 * 512 * token, 3 * 512 * token)


def test_mixtrals_context_is_not_cut_to_its_window():
    made = plan(MIXTRAL)
    assert (made.fits, made.limits.max_model_len) == (True, 131072)
    assert made.limits.max_num_seqs >= 16
    assert made.limits.snapshots >= 8


def test_requests_whose_rings_would_not_fit_get_a_context_that_needs_none():
    made = plan(MIXTRAL, max_num_seqs=256)
    assert (made.fits, made.limits.max_model_len, made.limits.has_states) == (True, 4096, False)


def test_a_context_that_needs_no_rings_comes_before_experts_in_ram():
    made = plan(MIXTRAL, max_num_seqs=112)
    assert (made.limits.max_model_len, made.placement.offload) == (4096, None)
    assert any("needs no states" in warning for warning in made.warnings)


@pytest.mark.parametrize(("rings", "slots", "snapshots"), [(2, 1, 1), (4, 2, 2)])
def test_a_few_rings_that_fit_are_used_before_steps_get_tiny(rings, slots, snapshots):
    needed = plan(MIXTRAL, max_num_seqs=slots, max_snapshots=snapshots, max_num_batched_tokens=2048).device
    memory = int((needed.total + needed.items["states"] // slots // 2) / Options().gpu_memory_utilization)
    made = plan(MIXTRAL, replace(H100, memory=memory, free_memory=memory))
    limits = made.limits
    assert (limits.max_num_seqs + limits.snapshots, limits.max_num_batched_tokens) == (rings, 2048)
    assert any("--max-model-len 4096" in warning for warning in made.warnings)


def test_a_prefill_node_without_snapshots_is_warned_of():
    warnings = plan(MIXTRAL, role="prefill", max_snapshots=0).warnings
    assert any("decode nodes compute every prompt again" in warning for warning in warnings)


def test_without_the_prefix_cache_there_are_no_snapshots():
    assert plan(MIXTRAL, enable_prefix_caching=False).limits.snapshots == 0


def test_too_many_snapshots_are_named():
    (problem,) = plan(MIXTRAL, RTX_4090, max_snapshots=1000, max_model_len=8192).problems
    assert "--max-snapshots left out" in problem.fix


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("llama", {"use_sliding_window": True, "sliding_window": 64}, "sliding-window attention in this family"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layers of the type linear_attention"),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"]}, "use_sliding_window"),
        ("qwen3_window", {"layer_types": ["sliding_attention"]}, "layer_types has 1 entries"),
        ("mixtral", {"sliding_window": 0}, "sliding_window must be between"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type set to per_head"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "lightning attention"),
        ("minimax_m2", {"scoring_func": "softmax"}, "softmax scores"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(family, change, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(SMALL[family], **change)


def test_minimax_reads_its_published_rotary_dim():
    model = spec_of(REAL_WIDTH["minimax_m2"], rope_parameters=None, partial_rotary_factor=None, rotary_dim=64)
    assert model.layers[0].sublayers[0].block.rope.width == 64


@pytest.mark.gpu
@pytest.mark.parametrize("family", NEW)
def test_on_a_gpu_preempted_requests_match_transformers(tmp_path, family):
    save_random(SMALL[family], tmp_path)
    prompts = random_prompts([40, 35, 20], vocab_size=211)
    with LLM(tmp_path, skip_tokenizer_init=True, kv_cache_tokens=128, max_num_batched_tokens=40, max_num_seqs=3) as llm:
        answers, logits = generate_with_logits(llm, prompts, new_tokens=45)
        assert llm.counters.preemptions > 0
    assert_matches(tmp_path, "float32", prompts, answers, logits)
    assert torch.isfinite(logits).all()
