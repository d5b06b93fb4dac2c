"""Gemma 4's variants, published layouts and refusals. test_families.py and test_windows.py have its usual paths."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma4AudioConfig, Gemma4Config, Gemma4VisionConfig

from snugllm import LLM, BadInputError, SamplingParams
from snugllm.spec.placement import Offload
from tests.support.checkpoints import REAL_WIDTH, SMALL, changed, save_random, spec_of
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise, generate, random_prompts
from tests.support.writers import WRITERS, modelopt, quantise

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "max_num_batched_tokens": 24, "max_model_len": 256}
QUANTISABLE = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
EXPERTS = r"\.experts\..*weight$"

VARIANTS = {
    "dense": {"enable_moe_block": False},
    "values-of-their-own": {"attention_k_eq_v": False, "attention_bias": True},
    "untied-and-uncapped": {"tie_word_embeddings": False, "final_logit_softcapping": None},
    "stretched": {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 90.0,
                "partial_rotary_factor": 0.3,
                "factor": 2.0,
            },
        }
    },
}


def assert_matches_transformers(folder, twin=None):
    with LLM(folder, **OPTIONS) as llm:
        assert_matches(twin or folder, "float32", *exercise(llm, [1, 40], new_tokens=3))
        return llm.plan


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_transformers(tmp_path, variant):
    assert_matches_transformers(save_random(changed("gemma4", **VARIANTS[variant]), tmp_path))


@pytest.mark.parametrize("offload", [Offload(0, 99, 1), Offload(2, 20, 30_000)], ids=["on-the-cpu", "streamed"])
def test_experts_in_ram_match_transformers(tmp_path, offload):
    with planning_with(offload):
        plan = assert_matches_transformers(save_random(SMALL["gemma4"], tmp_path))
    assert plan.device.items["experts"] > 0


def test_the_towers_of_the_whole_model_are_skipped(tmp_path, capsys):
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma4Config(
        text_config=SMALL["gemma4"],
        vision_config=Gemma4VisionConfig(**tower, intermediate_size=8, num_key_value_heads=2, head_dim=8),
        audio_config=Gemma4AudioConfig(**tower, output_proj_dims=8),
    )
    names = load_file(save_random(config, tmp_path) / "model.safetensors")
    parts = {name.split(".")[1] for name in names}
    assert parts == {"language_model", "vision_tower", "embed_vision", "audio_tower", "embed_audio"}
    assert assert_matches_transformers(tmp_path).model.family == "gemma4"
    assert "no use" not in capsys.readouterr().err


def one_by_one(tensors):
    """Quantisers part the stacks of experts into modules."""
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        experts = name.removesuffix(".down_proj")
        stacks = (*tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1), tensors.pop(name))
        for projection, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
            tensors |= {f"{experts}.{i}.{projection}.weight": matrix.clone() for i, matrix in enumerate(stack)}
    return tensors


def stacked(tensors):
    """Undo that, for transformers."""
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        experts = name.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{i}.{projection}.weight") for i in range(SMALL["gemma4"].num_experts)])
            for projection in ("gate_proj", "up_proj", "down_proj")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}
    return tensors


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("writer", "matrices"),
    [(partial(modelopt, "NVFP4"), EXPERTS), (WRITERS["nvfp4"], EXPERTS), (WRITERS["fp8-channel"], r"_proj\.weight$")],
    ids=["modelopt-nvfp4", "nvfp4", "fp8"],
)
def test_published_formats_match_transformers(tmp_path, capsys, writer, matrices):
    original = save_random(Gemma4Config(text_config=changed("gemma4", **QUANTISABLE)), tmp_path / "original")
    rewrite(original, one_by_one)
    folder = quantise(original, tmp_path / "quantised", writer(), matrices)
    rewrite(folder / "decoded", stacked)
    assert set(assert_matches_transformers(folder, twin=folder / "decoded").weight_formats) > {"unquantised"}
    assert "no use" not in capsys.readouterr().err


@pytest.mark.parametrize("keys_are_values", [True, False])
def test_global_layers_read_the_same_as_published_and_as_transformers_saves_them(keys_are_values):
    published = REAL_WIDTH["gemma4"].to_dict() | {"global_head_dim": 384, "num_global_key_value_heads": 4}
    published |= {"attention_k_eq_v": keys_are_values, "num_hidden_layers": 13, "layer_types": None}
    del published["per_layer_config"]
    saved = type(SMALL["gemma4"])(**json.loads(json.dumps(published)))
    assert "global_head_dim" not in saved.to_dict()
    model = spec_of(saved)
    assert model == spec_of(saved, **published, per_layer_config=None)
    assert [index for index, layer in enumerate(model.layers) if layer.sublayers[0].block.head_dim == 384] == [
        5,
        11,
        12,
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size_per_layer_input": 256}, "per-layer inputs"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "bidirectional attention"),
        ({"hidden_activation": "relu"}, "the activation relu"),
        ({"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"per_layer_config": {"1": {"intermediate_size": 9}}}, "intermediate_size in per_layer_config"),
        ({"rope_parameters": {"rope_theta": 100.0}}, "no section for sliding_attention"),
        ({"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "linear rotary scaling"),
        ({"top_k_experts": 8}, "top_k_experts must be between 1 and 7"),
        ({"final_logit_softcapping": 0}, "final_logit_softcapping must be above 0"),
    ],
)
def test_what_snug_lacks_is_refused_by_name(change, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(SMALL["gemma4"], **change)


def test_dummy_weights_give_each_request_tokens_of_its_own(tmp_path):
    """Otherwise a batch would share its experts, and `snug bench` would overstate its speed."""
    changed("gemma4", hidden_size=2816, vocab_size=2000, final_logit_softcapping=30.0).save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", load_format="dummy", skip_tokenizer_init=True, max_model_len=64) as llm:
        answers = generate(llm, random_prompts([4] * 16, 2000), SamplingParams(temperature=0, max_tokens=3))
    assert len({answer[-1] for answer in answers}) >= 15
