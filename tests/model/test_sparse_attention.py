"""Sparse attention, beyond the comparisons that every family has."""

import pytest
from transformers import GlmMoeDsaConfig

from snugllm import LLM, BadInputError
from snugllm.model.blocks import selection
from snugllm.planner.planner import plan_memory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload
from snugllm.spec.sizes import GIB, MIB
from tests.support.checkpoints import REAL_WIDTH, SMALL, changed, save_random, spec_of
from tests.support.gpus import H100
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise, reference_logits, relative_error
from tests.support.writers import WRITERS, quantise

OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_tokens": 1024, "max_num_seqs": 4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IN_BLOCKS = {
    "hidden_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "index_head_dim": 32,
    "moe_intermediate_size": 32,
}


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_are_scored_in_runs_that_cross_spans(tmp_path, monkeypatch, device):
    monkeypatch.setattr(selection, "MOST_SCORES", 700)
    folder = save_random(SMALL["glm_moe_dsa"], tmp_path)
    with LLM(folder, device=device, max_model_len=250, max_num_batched_tokens=200, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [3, 30, 45, 120], new_tokens=3))


def test_the_choice_matters_to_these_tests(tmp_path):
    folder = save_random(SMALL["deepseek_v32"], tmp_path)
    with LLM(folder, device="cpu", hf_overrides={"index_topk": 22}, **OPTIONS) as llm:
        prompts, answers, logits = exercise(llm, [40], new_tokens=2)
    assert relative_error(logits, reference_logits(folder, logits.dtype, prompts, answers)) > 1e-2


@pytest.mark.parametrize(
    ("weights", "matrices"),
    [("fp8-block-ue8m0", r"(?<!weights)(_proj\w*|wq_b|wk)\.weight$"), ("nvfp4", r"experts\.\d+\.")],
    ids=["fp8", "nvfp4-experts"],
)
def test_published_formats_match_with_experts_in_ram(tmp_path, weights, matrices):
    original = save_random(changed("glm_moe_dsa", **IN_BLOCKS), tmp_path / "original")
    folder = quantise(original, tmp_path / weights, WRITERS[weights](), matrices)
    offload = Offload(gpu_experts=2, stream_threshold=20, stream_buffer=20_000)
    with planning_with(offload), LLM(folder, device="cpu", **OPTIONS) as llm:
        assert len(llm.plan.to_json()["weight_formats"]) == 2
        assert_matches(folder / "decoded", "float32", *exercise(llm, [40], new_tokens=2))


def plan(model, **options):
    return plan_memory("model", model, Machine(H100, 64 * GIB), Options(**options))


@pytest.mark.parametrize(("cache", "itemsize"), [("auto", 2), ("fp8", 1)])
def test_only_layers_with_an_indexer_keep_its_keys(cache, itemsize):
    made = plan(spec_of(REAL_WIDTH["glm_moe_dsa"]), kv_cache_tokens=4096, kv_cache_dtype=cache)
    assert made.device.items["kv_cache"] == 4096 * (2 * 576 + 128) * itemsize


def test_the_workspace_does_not_grow_with_the_context():
    model = spec_of(REAL_WIDTH["glm_moe_dsa"], max_position_embeddings=2**20)
    short, long = (plan(model, max_model_len=context).device.items["workspace"] for context in (2**13, 2**20))
    assert short == long < 2048 * MIB


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FSSFFSFSS"},
        {"index_topk_pattern": ["full", "shared", "shared"] * 3},
    ],
)
def test_layers_share_a_choice_as_in_transformers(fields):
    theirs = GlmMoeDsaConfig(num_hidden_layers=9, **fields)
    layers = spec_of(theirs, indexer_types=None, **fields).layers
    assert ["full" if layer.sublayers[0].block.indexer else "shared" for layer in layers] == theirs.indexer_types


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"indexer_types": ["shared"] * 4}, "the first layer has no indexer"),
        ({"indexer_types": ["full"]}, "each of the 4 layers"),
        ({"indexer_types": None, "index_topk_pattern": "FSXS"}, "index_topk_pattern"),
        ({"index_topk": 10**6}, "index_topk"),
        ({"index_head_dim": 4}, "index_head_dim"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
    ],
)
def test_a_bad_config_is_refused_by_name(fields, named):
    with pytest.raises(BadInputError, match=named):
        spec_of(SMALL["glm_moe_dsa"], **fields)
