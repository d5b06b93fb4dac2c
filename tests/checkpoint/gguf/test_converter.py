"""Hybrid and sparse families, as llama.cpp's own tools write them, give the logits of their checkpoints."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from snugllm import LLM, BadInputError
from snugllm.spec.placement import Offload
from tests.checkpoint.gguf.test_architectures import IN_BLOCKS, save
from tests.support import gguf_sources, kimi_k3, llama_cpp, newest
from tests.support.checkpoints import SMALL, changed, save_random
from tests.support.gguf_files import put_back, save_gguf
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise
from tests.support.published import in_published_layout
from tests.support.ranks import launcher
from tests.support.writers import in_gpt_oss_mxfp4

pytestmark = llama_cpp.needed

OPTIONS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 256}

# Rows are whole blocks of 256. As in the published models, one such block holds two value heads.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
_DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
CHANGES = {
    "qwen3_next": _SIZES | _DELTA_NET | _EXPERTS | {"mlp_only_layers": []},
    "qwen3_5": _SIZES | _DELTA_NET | {"linear_num_value_heads": 12},
    "qwen3_5_moe": _SIZES | _DELTA_NET | _EXPERTS,
    "gpt_oss": _SIZES | {"swiglu_limit": 7.0},
    "gemma4": _SIZES
    | {"moe_intermediate_size": 64, "per_layer_config": {1: {"head_dim": 128, "num_key_value_heads": 1}}},
}

_LATENT = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
_YARN = SMALL["deepseek_v32"].rope_parameters | {"mscale": 1.0, "mscale_all_dim": 1.0}
_SPARSE = _LATENT | {"index_head_dim": 64, "num_nextn_predict_layers": 1}
_K3 = _LATENT | kimi_k3.linear_attention(5, heads=8, head_dim=64) | {"routed_expert_hidden_size": 512}
WITH_LATENTS = {
    "deepseek_v32": _SPARSE | {"rope_parameters": _YARN, "scoring_func": "sigmoid"},
    "glm_moe_dsa": _SPARSE,
    "kimi_k3": _K3,
    "kimi_k31": _K3 | {"dsa_config": SMALL["kimi_k31"].text["dsa_config"] | {"dsa_layers": [4, 5]}},
}


def draft_layer(weights, family):
    """Return the layer for multi-token prediction that published checkpoints have. The converter counts it too."""
    if family.startswith("qwen"):
        layer, norm = "mtp.layers.0.", "mtp.norm.weight"
    elif family in ("deepseek_v32", "glm_moe_dsa"):
        layer = f"model.layers.{SMALL[family].num_hidden_layers}."
        norm = f"{layer}enorm.weight"
    else:
        return {}
    draft = {name.replace("model.layers.1.", layer): tensor for name, tensor in weights.items() if ".layers.1." in name}
    return draft | {norm: weights["model.norm.weight"]}


def convert(folder, family, path, *flags):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | draft_layer(weights, family), folder / "model.safetensors")
    llama_cpp.convert(folder, path, *flags)
    save_file(weights, folder / "model.safetensors")
    return path


def assert_file_matches(llm, folder, length=40):
    with llm:
        assert_matches(folder, "float32", *exercise(llm, [length], new_tokens=3))


def assert_alike(ours, theirs):
    for name in ours.keys() & theirs.keys():
        np.testing.assert_allclose(ours[name].squeeze(), theirs[name].squeeze(), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("family", "changes"), (CHANGES | WITH_LATENTS).items(), ids=CHANGES | WITH_LATENTS)
def test_a_converted_and_a_quantised_file_match_their_reference(tmp_path, family, changes):
    folder = save_random(changed(family, **changes), tmp_path / "original")
    file = convert(folder, family, tmp_path / "model.gguf")
    assert_file_matches(LLM(file, **OPTIONS), folder)

    # So the files of the other tests, which need no llama.cpp, are as it writes them.
    theirs = llama_cpp.read_tensors(file)
    ours = llama_cpp.read_tensors(save_gguf(folder, tmp_path / "ours.gguf"))
    assert len(ours.keys() - theirs.keys()) == (4 if family == "qwen3_5" else 0)  # which it joins in pairs
    assert_alike(ours, theirs)

    quantised = llama_cpp.quantise(file, "Q4_K_M")
    for fused in (False, True):
        put_back(folder, llama_cpp.read_tensors(quantised), fused=fused)
    with launcher(most_ranks=2) as load:
        for llm in (LLM(quantised, **OPTIONS), load(llama_cpp.split(quantised, 20), 2, **OPTIONS)):
            assert any("Q4_K" in name for name in llm.plan.weight_formats)
            assert_file_matches(llm, folder)


@pytest.mark.parametrize("family", newest.MAKERS)
def test_a_converted_file_of_several_streams_matches_its_reference(tmp_path, family):
    def type_of(name):
        return "MXFP4" if family == "deepseek_v4" and "_exps" in name else "F32"

    folder, file = save(tmp_path, family, IN_BLOCKS[family], type_of=type_of)
    published = gguf_sources.as_published(folder, tmp_path / "published")
    converted = llama_cpp.convert(published, tmp_path / "converted.gguf", "--no-mtp")
    assert_file_matches(LLM(converted, **OPTIONS), folder, length=140)

    theirs = llama_cpp.read_tensors(converted)
    ours = llama_cpp.read_tensors(file)
    if family == "qwen4_exp":  # It joins some matrices, unless they were in fp8.
        ours |= llama_cpp.read_tensors(save_gguf(folder, tmp_path / "fused.gguf", fused=True))
    assert theirs.keys() <= ours.keys()
    assert_alike(ours, theirs)


def test_gpt_oss_stays_in_the_mxfp4_that_it_is_published_in(tmp_path):
    original = save_random(changed("gpt_oss", **CHANGES["gpt_oss"]), tmp_path / "original")
    folder = in_gpt_oss_mxfp4(original, tmp_path / "mxfp4")
    llm = LLM(llama_cpp.convert(folder, tmp_path / "model.gguf"), **OPTIONS)
    assert any("MXFP4" in name for name in llm.plan.weight_formats)
    assert_file_matches(llm, folder / "decoded")


def test_kimi_k3_stays_in_the_mxfp4_that_it_is_published_in(tmp_path):
    folder = in_published_layout(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["num_key_value_heads"] = text["num_attention_heads"]  # as published, and as the converter supposes
    (folder / "config.json").write_text(json.dumps(config))
    file = llama_cpp.convert(folder, tmp_path / "model.gguf")
    with planning_with(Offload(2, 20, 30_000)):
        llm = LLM(file, **OPTIONS)
    assert any("MXFP4" in name for name in llm.plan.weight_formats)
    assert llm.plan.device.items["experts"] > 0
    assert_file_matches(llm, folder)
    with launcher(most_ranks=3) as load:
        assert_file_matches(load(file, 3, **OPTIONS), folder)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_layer_for_multi_token_prediction_may_be_left_out_but_is_no_model_alone(tmp_path, family):
    folder = save_random(changed(family, **WITH_LATENTS[family]), tmp_path / "original")
    assert_file_matches(LLM(convert(folder, family, tmp_path / "model.gguf", "--no-mtp"), **OPTIONS), folder)
    with pytest.raises(BadInputError, match="only the layers for multi-token prediction"):
        LLM(convert(folder, family, tmp_path / "draft.gguf", "--mtp"), **OPTIONS)


@pytest.mark.parametrize("family", CHANGES)
def test_the_converter_may_fuse_matrices(tmp_path, family):
    folder = save_random(changed(family, **CHANGES[family]), tmp_path / "original")
    flags = ["--fuse-qkv"] if family == "gpt_oss" else ["--fuse-qkv", "--fuse-gate-up-exps"]
    file = convert(folder, family, tmp_path / "model.gguf", *flags)
    assert_file_matches(LLM(file, **OPTIONS), folder)
