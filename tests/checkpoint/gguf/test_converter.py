"""The hybrid families' files, as llama.cpp's own tools write them, give the logits of their checkpoints."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from snugllm import LLM
from tests.support import llama_cpp
from tests.support.checkpoints import changed, save_random
from tests.support.gguf_files import put_back, save_gguf
from tests.support.parity import assert_matches, exercise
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


def add_draft_layer(folder):
    """Published Qwen checkpoints have a layer for multi-token prediction, which the converter counts as a block."""
    weights = load_file(folder / "model.safetensors")
    draft = {
        name.replace("model.layers.1.", "mtp.layers.0."): tensor
        for name, tensor in weights.items()
        if ".layers.1." in name
    }
    draft["mtp.norm.weight"] = weights["model.norm.weight"]
    save_file(weights | draft, folder / "model.safetensors")
    return weights


def convert(folder, family, path, *flags):
    if not family.startswith("qwen"):
        return llama_cpp.convert(folder, path, *flags)
    weights = add_draft_layer(folder)
    llama_cpp.convert(folder, path, *flags)
    save_file(weights, folder / "model.safetensors")
    return path


def assert_file_matches(llm, folder):
    with llm:
        assert_matches(folder, "float32", *exercise(llm, [40], new_tokens=3))


@pytest.mark.parametrize("family", CHANGES)
def test_a_converted_and_a_quantised_file_match_transformers(tmp_path, family):
    folder = save_random(changed(family, **CHANGES[family]), tmp_path / "original")
    file = convert(folder, family, tmp_path / "model.gguf")
    assert_file_matches(LLM(file, **OPTIONS), folder)

    # So the files of the other tests, which need no llama.cpp, are as it writes them.
    theirs = llama_cpp.read_tensors(file)
    ours = llama_cpp.read_tensors(save_gguf(folder, tmp_path / "ours.gguf"))
    assert len(ours.keys() - theirs.keys()) == (4 if family == "qwen3_5" else 0)  # which it joins in pairs
    for name in ours.keys() & theirs.keys():
        np.testing.assert_allclose(ours[name].squeeze(), theirs[name].squeeze(), rtol=1e-6, err_msg=name)

    quantised = llama_cpp.quantise(file, "Q4_K_M")
    for fused in (False, True):
        put_back(folder, llama_cpp.read_tensors(quantised), fused=fused)
    with launcher(most_ranks=2) as load:
        for llm in (LLM(quantised, **OPTIONS), load(quantised, 2, **OPTIONS)):
            assert any("Q4_K" in name for name in llm.plan.weight_formats)
            assert_file_matches(llm, folder)


def test_gpt_oss_stays_in_the_mxfp4_that_it_is_published_in(tmp_path):
    original = save_random(changed("gpt_oss", **CHANGES["gpt_oss"]), tmp_path / "original")
    folder = in_gpt_oss_mxfp4(original, tmp_path / "mxfp4")
    llm = LLM(llama_cpp.convert(folder, tmp_path / "model.gguf"), **OPTIONS)
    assert any("MXFP4" in name for name in llm.plan.weight_formats)
    assert_file_matches(llm, folder / "decoded")


@pytest.mark.parametrize("family", CHANGES)
def test_the_converter_may_fuse_matrices(tmp_path, family):
    folder = save_random(changed(family, **CHANGES[family]), tmp_path / "original")
    flags = ["--fuse-qkv"] if family == "gpt_oss" else ["--fuse-qkv", "--fuse-gate-up-exps"]
    file = convert(folder, family, tmp_path / "model.gguf", *flags)
    assert_file_matches(LLM(file, **OPTIONS), folder)
