"""DeepSeek-V4, GLM-5.3-Flash and Qwen3.8-Flash-Next, beyond the comparisons that every family has."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError
from snugllm.spec.placement import Offload
from tests.support import newest
from tests.support.checkpoints import SMALL, changed, save_random, spec_of
from tests.support.offload import planning_with
from tests.support.parity import (
    assert_matches,
    exercise,
    generate_with_logits,
    random_prompts,
    reference_logits,
    relative_error,
)

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "max_num_batched_tokens": 24, "max_model_len": 256}
END = SMALL["qwen4_exp"].eos_token_id


def rates(chosen, whole):
    return {"compress_rates": {"compressed_sparse_attention": chosen, "heavily_compressed_attention": whole}}


SIZES = {
    "v4-groups-of-2-and-16": ("deepseek_v4", rates(2, 16) | {"hc_mult": 4}),
    "v4-groups-of-16-and-2": ("deepseek_v4", rates(16, 2) | {"index_topk": 2, "hc_mult": 1, "sliding_window": 1}),
    "v4-groups-of-8": ("deepseek_v4", rates(8, 8) | {"tie_word_embeddings": True, "rope_parameters": None}),
    "glm-groups-of-1": ("glm5_next", {"index_kpool": 1, "hc_mult": 1, "linear_lower_bound": None}),
    "glm-groups-of-16": ("glm5_next", {"index_kpool": 16, "index_topk": 32, "indexer_types": ["full"] * 3}),
    "qwen-groups-of-1": ("qwen4_exp", {"indexer_compress_ratio": 1, "ple_layer_ids": [], "output_gate_type": None}),
    "qwen-groups-of-16": ("qwen4_exp", {"indexer_compress_ratio": 16, "indexer_budget": 32, "hc_count": 4}),
    "qwen-more-ngrams": ("qwen4_exp", {"ple_layer_ids": [1, 2], "ngram_size": 8, "ple_conv_kernel_size": 2}),
}


@pytest.mark.parametrize("name", SIZES)
def test_other_sizes_match_transformers(tmp_path, name):
    family, changes = SIZES[name]
    folder = save_random(changed(family, **changes), tmp_path)
    with LLM(folder, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 60], new_tokens=5))


@pytest.mark.parametrize("context", [3, 18])
@pytest.mark.parametrize("family", newest.SMALL)
def test_a_context_may_be_shorter_than_a_window_or_a_group(tmp_path, family, context):
    folder = save_random(SMALL[family], tmp_path)
    prompts = random_prompts([context - 2], vocab_size=200)
    with LLM(folder, **OPTIONS | {"max_model_len": context}) as llm:
        assert_matches(folder, "float32", prompts, *generate_with_logits(llm, prompts, new_tokens=2))


def test_requests_that_share_part_of_a_long_group_keep_their_own_compressed_keys(tmp_path):
    """Each prompt leaves its stem inside a group of 128 tokens. The last two go on from pages that others have read."""
    folder = save_random(changed("deepseek_v4", **rates(4, 128)), tmp_path)
    stem, other, third = random_prompts([400, 230, 100], vocab_size=200)
    turns = [
        [stem[:170]],
        [stem, stem[:170] + other],
        [stem[:290] + third, stem[:170] + third],
        [[*stem, 1], [*stem[:170], *other, 1]],
    ]
    options = OPTIONS | {"max_model_len": 512, "max_num_batched_tokens": 150, "kv_cache_tokens": 2048}
    answers = []
    logits = []
    with LLM(folder, **options) as llm:
        for turn in turns:
            before = llm.counters.cached_tokens
            turns_answers, turns_logits = generate_with_logits(llm, turn, new_tokens=4)
            assert not answers or llm.counters.cached_tokens - before >= 2 * 160
            answers += turns_answers
            logits += turns_logits
    assert_matches(folder, "float32", [prompt for turn in turns for prompt in turn], answers, logits)


def test_a_long_group_survives_preemption(tmp_path):
    folder = save_random(changed("deepseek_v4", **rates(4, 128)), tmp_path)
    prompts = random_prompts([120, 250], vocab_size=200)
    with LLM(folder, **OPTIONS | {"max_model_len": 384, "max_num_batched_tokens": 512, "kv_cache_tokens": 400}) as llm:
        run = generate_with_logits(llm, prompts, new_tokens=20)
        assert llm.counters.preemptions > 0
    assert_matches(folder, "float32", prompts, *run)


def test_no_ngram_reaches_past_an_end_token(tmp_path):
    folder = save_random(changed("qwen4_exp", eos_token_id=[END, 9]), tmp_path)
    prompts = [[END], [END, END, 1], [1, 2, END, 3, 4, 9, 5, END, END, 6, END, 8] * 3, [*range(20, 43), END, 1, END]]
    with LLM(folder, **OPTIONS) as llm:
        assert_matches(folder, "float32", prompts, *generate_with_logits(llm, prompts, new_tokens=3))


@pytest.mark.parametrize("model_type", ["qwen4_exp", "qwen4_moe", "qwen4_moe_text"])
def test_qwen4_and_a_vision_tower_load(tmp_path, capsys, model_type):
    folder = save_random(newest.qwen4(model_type), tmp_path)
    with LLM(folder, **OPTIONS) as llm:
        assert llm.plan.model.family == model_type
        assert_matches(folder, "float32", *exercise(llm, [40], new_tokens=2))
    assert "no use" not in capsys.readouterr().err


@pytest.mark.parametrize("family", newest.SMALL)
def test_experts_in_ram_match(tmp_path, capsys, family):
    folder = save_random(SMALL[family], tmp_path)
    offload = Offload(2, stream_threshold=20, stream_buffer=30_000, follows_routing=True)
    with planning_with(offload), LLM(folder, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))
    assert "no use" not in capsys.readouterr().err


@pytest.mark.parametrize("family", newest.SMALL)
def test_an_fp8_cache_stays_close(tmp_path, family):
    """Rounding changes some choices of keys and experts, so the median row counts."""
    folder = save_random(SMALL[family], tmp_path)
    with LLM(folder, kv_cache_dtype="fp8", **OPTIONS) as llm:
        prompts, answers, logits = exercise(llm, [1, 75], new_tokens=4)
    errors = torch.tensor([*map(relative_error, logits, reference_logits(folder, torch.float32, prompts, answers))])
    assert 1e-4 < errors.median() < 0.1


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v4", {"o_groups": 4}, "6 attention heads do not make 4 equal o_groups"),
        ("deepseek_v4", {"num_key_value_heads": 2}, "several KV heads"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 4, 64]}, "the ratio 64"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 4]}, "compress_ratios"),
        ("deepseek_v4", {"layer_types": ["full_attention"] * 3}, "full_attention"),
        ("deepseek_v4", rates(3, 128), "groups of 3 tokens"),
        ("deepseek_v4", rates(32, 128), "groups of 32 tokens"),
        ("deepseek_v4", rates(4, 1024), "groups of 1024 tokens"),
        ("deepseek_v4", {"mlp_layer_types": ["dense"] * 3}, "mlp_layer_types"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "softmax"),
        ("deepseek_v4", {"expert_dtype": "int4"}, "int4"),
        ("deepseek_v4", {"hc_mult": 9}, "hc_mult"),
        ("deepseek_v4", {"hc_sinkhorn_iters": 10**9}, "hc_sinkhorn_iters"),
        ("deepseek_v4", {"index_head_dim": 4}, "index_head_dim"),
        ("deepseek_v4", {"rope_parameters": {"main": 3, "compress": 4}}, "rope_parameters"),
        ("glm5_next", {"qk_rope_head_dim": 8}, "rotary positions"),
        ("glm5_next", {"mhc": False}, "mhc"),
        ("glm5_next", {"index_topk": 21}, "multiple of index_kpool"),
        ("glm5_next", {"indexer_types": ["full", "shared", "full"]}, "no indexer"),
        ("glm5_next", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("glm5_next", {"linear_lower_bound": 1.0}, "lower_bound"),
        ("qwen4_exp", {"indexer_kv_heads": 2}, "several KV heads"),
        ("qwen4_exp", {"indexer_budget": 21}, "multiple of indexer_compress_ratio"),
        ("qwen4_exp", {"ple_layer_ids": [0]}, "counted from 1"),
        ("qwen4_exp", {"ple_embed_dim": 43}, "ple_embed_dim"),
        ("qwen4_exp", {"ngram_size": 1}, "ngram_size"),
        ("qwen4_exp", {"ngram_vocab_size_base": 10**12}, "ngram_vocab_size_base"),
        ("qwen4_exp", {"make_ngram_vocab_size_divisible_by": 2**31 - 1}, "make_ngram_vocab_size_divisible_by"),
        ("qwen4_exp", {"ple_embedding_dtype": "int8"}, "ple_embedding_dtype int8"),
        ("qwen4_exp", {"eos_token_id": None}, "eos_token_id"),
    ],
)
def test_a_bad_config_is_refused_by_name(family, changes, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(SMALL[family].get_text_config(), **changes)


TABLE = "model.layers.1.ple.ple_embedding"
HASHES = "model.layers.0.ffn.gate.tid2eid"


@pytest.mark.parametrize(
    ("family", "name", "spoil", "cause"),
    [
        ("deepseek_v4", HASHES, lambda table: table + 1, "tid2eid"),
        ("deepseek_v4", HASHES, lambda table: table - 2**32, "tid2eid"),
        ("deepseek_v4", HASHES, torch.Tensor.float, "tid2eid .* is F32"),
        ("qwen4_exp", f"{TABLE}.ngram_embedding.shard_3.weight", None, "shard_3.weight, and the checkpoint lacks it"),
        ("qwen4_exp", f"{TABLE}.ngram_embedding.shard_4.weight", lambda rows: rows[1:], "shard_4.weight .* shape"),
        ("qwen4_exp", f"{TABLE}.layer_multipliers", torch.neg, "layer_multipliers"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, family, name, spoil, cause):
    file = save_random(SMALL[family], tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensor = tensors.pop(name)
    save_file(tensors | ({name: spoil(tensor)} if spoil else {}), file)
    with pytest.raises(BadInputError, match=cause):
        LLM(tmp_path, **OPTIONS)
