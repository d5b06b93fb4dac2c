"""Several ranks over Gloo, against one rank and against transformers."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError, SamplingParams
from snugllm.spec.placement import Offload, Shard
from tests.support import newest, quantised_hybrids, quantised_newest
from tests.support.checkpoints import GRANITE, changed, greedy_cases, save_random
from tests.support.drafters import drafting, noting_drafts, save_pair
from tests.support.parity import (
    assert_evicted_prompts_return,
    assert_matches,
    exercise,
    generate,
    random_prompts,
    relative_error,
)
from tests.support.published import in_published_layout
from tests.support.ranks import launcher
from tests.support.writers import WRITERS, in_gpt_oss_mxfp4, quantise

LIMITS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512}
OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, **LIMITS}

# Blocks of 128 cut experts of 384 into 256 and 128, or leave a fourth rank none. Four ranks repeat the two KV heads.
_BLOCKS = {"hidden_size": 256, "intermediate_size": 160, "moe_intermediate_size": 384, "num_hidden_layers": 2}
_EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
GROUPED = _BLOCKS | _EXPERTS | {"num_attention_heads": 8, "head_dim": 64}
LATENT = _BLOCKS | _EXPERTS | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 20, "v_head_dim": 64}


@pytest.fixture(scope="module")
def load():
    with launcher(most_ranks=4) as load:
        yield load


def checkpoint(tmp_path, family, changes, weights=None):
    """With the folder that transformers reads."""
    original = save_random(changed(family, **changes), tmp_path / "original")
    if weights is None:
        return original, original
    return quantise(original, tmp_path / weights, WRITERS[weights]()), tmp_path / weights / "decoded"


@pytest.mark.parametrize("weights", [None, "fp8-ragged-block", "int4-asymmetric"], ids=["float32", "fp8", "int4"])
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_output_of_one(load, tmp_path, ranks, family, weights):
    heads = {"num_attention_heads": 6 * ranks, "num_key_value_heads": 6 * ranks}
    folder, twin = checkpoint(tmp_path, family, GROUPED if family == "glm4_moe" else LATENT | heads, weights)
    with load(folder, ranks, **OPTIONS) as llm:
        prompts, answers, logits = exercise(llm, [1, 40], new_tokens=2)
    with LLM(folder, **OPTIONS) as alone:
        assert answers == exercise(alone, [1, 40], new_tokens=2)[1]
    assert_matches(twin, "float32", prompts, answers, logits)

    shards, model = [Shard(llm.plan.placement, rank) for rank in range(ranks)], llm.plan.model
    if family == "deepseek_v3":
        assert [len(model.layers[0].sublayers[0].block.split(shard)) for shard in shards] == [6] * ranks
    if weights == "fp8-ragged-block":
        assert [len(model.moe.split(shard).width) for shard in shards] == {2: [256, 128], 4: [128, 128, 128, 0]}[ranks]


def test_ranks_cut_nvfp4_inside_a_chunk(load, tmp_path):
    folder, twin = checkpoint(tmp_path, "glm4_moe", GROUPED | {"moe_intermediate_size": 96}, "nvfp4")
    with load(folder, 2, **OPTIONS) as llm:
        assert len(llm.plan.model.moe.split(Shard(llm.plan.placement)).width) == 48
        assert_matches(twin, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize(("ranks", "whole_experts", "in_mxfp4"), [(2, False, False), (2, True, True), (3, False, True)])
def test_ranks_add_each_bias_of_gpt_oss_once(load, tmp_path, capsys, ranks, whole_experts, in_mxfp4):
    folder, twin = checkpoint(tmp_path, "gpt_oss", {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32})
    if in_mxfp4:
        folder = in_gpt_oss_mxfp4(folder, tmp_path / "mxfp4")
        twin = folder / "decoded"
    with load(folder, ranks, enable_expert_parallel=whole_experts, **OPTIONS) as llm:
        assert llm.plan.placement.whole_experts == whole_experts
        assert_matches(twin, "float32", *exercise(llm, [1, 40], new_tokens=2))
    assert "no use" not in capsys.readouterr().err


@pytest.mark.parametrize(("ranks", "whole_experts"), [(3, False), (2, True)])
def test_ranks_slice_a_gated_shared_expert(load, tmp_path, ranks, whole_experts):
    sizes = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 48}
    folder, _ = checkpoint(tmp_path, "qwen3_5_moe", sizes)
    with load(folder, ranks, enable_expert_parallel=whole_experts, **OPTIONS) as llm:
        assert llm.engine.runner.program.banks[0].resident.holds_shared != whole_experts
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_ranks_split_the_delta_rule_by_key_head(load, tmp_path, family, ranks):
    """Three key heads split unevenly between two ranks, and two leave a third rank none."""
    folder, _ = checkpoint(tmp_path, family, {})
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("recipe", quantised_hybrids.RECIPES)
def test_ranks_split_quantised_hybrids(load, tmp_path, recipe, ranks):
    folder = quantised_hybrids.write(quantised_hybrids.RECIPES[recipe], tmp_path)
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("family", newest.SMALL)
def test_ranks_share_several_streams(load, tmp_path, family, ranks):
    folder, _ = checkpoint(tmp_path, family, {})
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 75], new_tokens=2))


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("recipe", quantised_newest.RECIPES)
def test_ranks_split_their_published_formats(load, tmp_path, recipe, ranks):
    """A table's shards straddle the cuts. Of three ranks, one has none of DeepSeek's two groups of heads."""
    folder = quantised_newest.write(quantised_newest.RECIPES[recipe], tmp_path)
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_ranks_quantise_to_the_fp8_of_one(load, tmp_path):
    _, twin = checkpoint(tmp_path, "glm4_moe", GROUPED, "fp8-channel")
    with load(tmp_path / "original", 3, quantization="fp8", **OPTIONS) as llm:
        assert_matches(twin, "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_ranks_take_the_cache_scales_of_their_own_heads(load, tmp_path):
    folder, _ = checkpoint(tmp_path, "llama", {"num_attention_heads": 4, "num_key_value_heads": 2})
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.3, 0.001])
    tensors["model.layers.0.self_attn.v_scale"] = torch.tensor([0.001, 5.0])
    save_file(tensors, folder / "model.safetensors")
    with load(folder, 3, kv_cache_dtype="fp8", **OPTIONS) as llm:
        *_, logits = exercise(llm, [1, 40], new_tokens=1)
    with LLM(folder, kv_cache_dtype="fp8", **OPTIONS) as alone:
        assert relative_error(logits, exercise(alone, [1, 40], new_tokens=1)[2]) < 1e-2


# The family, changes to its config, and whether ranks end up with whole experts.
SPLITS = {
    "repeated-kv-heads-and-biases": ("llama", {}, False),
    "a-rank-without-heads": ("qwen2", {"num_attention_heads": 2}, False),
    "fused-experts-in-uneven-slices": ("granitemoe", {"intermediate_size": 90, "num_local_experts": 4}, False),
    "a-rank-without-experts": ("mixtral", {"num_local_experts": 2}, True),
    "latent-with-an-empty-slice": ("deepseek_v2", {"moe_intermediate_size": 10}, True),
    "a-rank-without-latent-heads": ("glm4_moe_lite", {"num_attention_heads": 2, "num_key_value_heads": 2}, True),
}


@pytest.mark.parametrize("name", SPLITS)
def test_every_kind_of_split_matches_transformers(load, tmp_path, name):
    family, changes, whole_experts = SPLITS[name]
    folder, _ = checkpoint(tmp_path, family, changes)
    with load(folder, 3, **OPTIONS) as llm:
        assert llm.plan.placement.whole_experts == whole_experts
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("minimax_m2", {}),  # A third rank repeats a KV head, which the norm must count once.
        ("minimax_m2", {"num_attention_heads": 2}),  # A third rank has no heads, and must still join the norm's sum.
        ("mixtral_window", {}),
        ("qwen3_window", {}),
        ("gemma4", {}),  # Each of its norms needs a sum over the ranks first.
    ],
    ids=["minimax_m2", "minimax_m2-with-two-heads", "mixtral_window", "qwen3_window", "gemma4"],
)
def test_windows_and_norms_across_heads_match_transformers(load, tmp_path, family, changes, ranks):
    folder, _ = checkpoint(tmp_path, family, changes)
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("whole_experts", [False, True])
def test_experts_in_host_memory_are_held_once(load, tmp_path, whole_experts):
    folder, _ = checkpoint(tmp_path, "mixtral", {"hidden_size": 64, "intermediate_size": 64})
    offload = Offload(gpu_experts=2, stream_threshold=20, stream_buffer=30_000)
    with load(folder, 2, offload=offload, enable_expert_parallel=whole_experts, **OPTIONS) as llm:
        assert llm.plan.placement.whole_experts == whole_experts
        layers, hosted, expert = 2, 3, 3 * 64 * 64 * 4
        assert sum(ledger.items["experts"] for ledger in llm.plan.devices) == layers * hosted * expert
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize(("gpu_experts", "whole_experts"), [(2, False), (1, True), (4, True)])
def test_each_rank_caches_its_own_experts(load, tmp_path, gpu_experts, whole_experts):
    """Of whole experts, the second rank has none on its device, or else none in RAM."""
    folder, _ = checkpoint(tmp_path, "mixtral", {"hidden_size": 64, "intermediate_size": 64})
    offload = Offload(gpu_experts, stream_threshold=20, stream_buffer=30_000, follows_routing=True, fetch_cost=0.8)
    with load(folder, 2, offload=offload, enable_expert_parallel=whole_experts, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=4))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_evicted_prompts_return_from_each_ranks_ram(load, tmp_path, family):
    folder, _ = checkpoint(tmp_path, family, {})
    with load(folder, 2, **OPTIONS | {"kv_cache_tokens": 96, "max_snapshots": 1, "host_cache": "8MiB"}) as llm:
        assert_evicted_prompts_return(llm, folder)


def test_penalties_biases_scores_and_preemption_are_those_of_one_rank(load, small_moe):
    def answers(llm):
        params = SamplingParams(
            seed=1, max_tokens=30, ignore_eos=True, repetition_penalty=1.5, logit_bias={7: 3}, prompt_logprobs=1
        )
        results = llm.generate([{"prompt_token_ids": each} for each in random_prompts([30, 20, 3], 211)], params)
        assert llm.counters.preemptions > 0
        scores = [place.logprob for each in results for row in each.prompt_logprobs[1:] for place in row.values()]
        return [each.outputs[0].token_ids for each in results], scores

    options = OPTIONS | {"kv_cache_tokens": 96}
    with load(small_moe, 2, **options) as llm, LLM(small_moe, **options) as alone:
        (tokens, scores), (expected_tokens, expected_scores) = answers(llm), answers(alone)
    assert tokens == expected_tokens
    assert scores == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "ranks 0 and 1 differ in: model[.]"),
        ({"max_model_len": 10**9}, "Rank 1: --max-model-len"),
    ],
)
def test_ranks_that_disagree_load_nothing(load, small_moe, capsys, theirs, cause):
    with pytest.raises(BadInputError, match=cause):
        load(small_moe, 2, theirs=theirs, **OPTIONS)
    assert "Loading" not in capsys.readouterr().err


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.experts.6.up_proj.weight", "lm_head.weight"])
def test_ranks_with_one_config_and_different_weights_load_nothing(load, small_moe, tmp_path, capsys, tensor):
    tuned = shutil.copytree(small_moe, tmp_path / "tuned")
    load(small_moe, 2, theirs={"folder": str(tuned)}, **OPTIONS).close()
    weights = load_file(small_moe / "model.safetensors")
    weights[tensor][-1] *= 2
    save_file(weights, tuned / "model.safetensors")
    capsys.readouterr()
    with pytest.raises(BadInputError, match=r"The weights of ranks 0 and 1 differ.*tuned"):
        load(small_moe, 2, theirs={"folder": str(tuned)}, **OPTIONS).close()
    assert "Loading" not in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.granite
def test_granite_on_two_ranks():
    cases = greedy_cases(GRANITE)
    with LLM(GRANITE, device="cpu", dtype="float32", tensor_parallel_size=2, kv_cache_tokens=2048) as llm:
        answers = generate(
            llm, [case["prompt_token_ids"] for case in cases], SamplingParams(temperature=0, max_tokens=32)
        )
    assert answers == [case["token_ids"] for case in cases]


@pytest.mark.parametrize(("ranks", "whole_experts"), [(3, False), (2, True)])
def test_ranks_sum_latent_experts_before_their_norm(load, tmp_path, ranks, whole_experts):
    """Of three ranks, the last has no share of the experts' width, and none of the latent's."""
    folder = in_published_layout(tmp_path)
    with load(folder, ranks, dtype="float32", enable_expert_parallel=whole_experts, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v32", 4), ("glm_moe_dsa", 3), ("kimi_k31", 2)])
def test_ranks_choose_the_same_keys(load, tmp_path, family, ranks):
    folder, _ = checkpoint(tmp_path, family, {})
    with load(folder, ranks, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 60], new_tokens=2))


@pytest.mark.parametrize(
    ("method", "family", "ranks"),
    [
        ("mtp", "qwen3_5_moe", 2),
        ("eagle3", "gpt_oss", 4),
        pytest.param("dflash", "deepseek_v3", 4, marks=pytest.mark.matrix),
        ("mtp", "deepseek_v4", 2),
        pytest.param("mtp", "deepseek_v4", 4, marks=pytest.mark.matrix),
        pytest.param("mtp", "glm5_next", 2, marks=pytest.mark.matrix),
        pytest.param("mtp", "qwen4_exp", 3, marks=pytest.mark.matrix),
    ],
)
def test_ranks_draft_as_one_does(load, tmp_path, method, family, ranks):
    """The model's head favours two tokens, which are often drafted rightly. One of four ranks has no drafter's head."""
    drafter = save_pair(method, family, tmp_path, vocab=70)
    weights = load_file(tmp_path / "model.safetensors")
    head = weights["head.weight" if family == "deepseek_v4" else "lm_head.weight"]
    head[0] *= 50
    head[-1] = -head[0]
    save_file(weights, tmp_path / "model.safetensors")
    params = SamplingParams(seed=0, temperature=0.5, max_tokens=24 // ranks, ignore_eos=True)
    results = []
    for loading in (partial(load, ranks=ranks), LLM):
        with drafting(tmp_path, drafter, loading, device="cpu") as llm, noting_drafts(llm) as rows:
            results.append((generate(llm, random_prompts([2, 20], 70), params), rows))
            assert llm.counters.accepted_tokens > 0 or method != "mtp"
    assert results[0] == results[1]
