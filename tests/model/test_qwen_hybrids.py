"""Qwen3-Next and Qwen3.5, as they are published. `test_families.py` and `test_ranks.py` have them too."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForImageTextToText,
    Qwen3_5Config,
    Qwen3_5MoeConfig,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3NextConfig,
)

from snugllm import LLM, BadInputError
from snugllm.checkpoint.config import Config
from snugllm.model.families import read_model
from snugllm.spec.placement import Offload
from tests.support.checkpoints import SMALL, changed, save_random, spec_of
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise, relative_error

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "max_num_batched_tokens": 24, "max_model_len": 256}


@pytest.mark.parametrize(("family", "whole"), [("qwen3_5", Qwen3_5Config), ("qwen3_5_moe", Qwen3_5MoeConfig)])
def test_the_vision_tower_and_the_draft_layer_are_skipped(tmp_path, capsys, family, whole):
    """The reference is the whole model, whose rotary positions have three axes."""
    rope = SMALL[family].rope_parameters | {"mrope_section": [1, 1, 1], "partial_rotary_factor": 0.25}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 50}
    text = changed(family, rope_parameters=rope, head_dim=24)
    config = whole(text_config=text.to_dict(), vision_config=tower, tie_word_embeddings=text.tie_word_embeddings)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name.split(".")[1] for name in tensors} >= {"language_model", "visual"}
    save_file(tensors | {"mtp.fc.weight": torch.zeros(50, 100)}, tmp_path / "model.safetensors")

    with LLM(tmp_path, **OPTIONS) as llm:
        assert llm.plan.model.family == family
        (prompt, *_), (answer, *_), logits = exercise(llm, [40], new_tokens=1)
    assert len(answer) == 1
    assert relative_error(logits[0], model(torch.tensor([prompt])).logits[0, -1].detach()) < 1e-4
    assert "no use" not in capsys.readouterr().err


def test_qwen3_next_matches_with_experts_in_ram(tmp_path):
    folder = save_random(SMALL["qwen3_next"], tmp_path)
    with planning_with(Offload(2, stream_threshold=20, stream_buffer=30_000)), LLM(folder, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("kind", [Qwen3NextConfig, Qwen3_5TextConfig, Qwen3_5MoeTextConfig])
def test_missing_fields_have_the_defaults_of_transformers(kind):
    whole = kind(num_hidden_layers=5)
    left_out = ("linear_", "layer_types", "head_dim", "rope_", "partial_", "norm_topk", "rms_", "decoder_")
    fields = {name: value for name, value in whole.to_dict().items() if not name.startswith(left_out)}
    assert read_model(Config(fields | {"dtype": "bfloat16"}, "the test's config")) == spec_of(whole)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_output_gate": False}, "attention without an output gate"),
        ({"output_gate_type": "sigmoid"}, "sigmoid as the output_gate_type"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "gelu_pytorch_tanh as the hidden_act"),
        ({"layer_types": ["linear_attention", "indexed_attention"]}, "layers of the type indexed_attention"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "sliding-window attention"),
        ({"layer_types": ["linear_attention"]}, "layer_types has 1 entries"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"scoring_func": "sigmoid"}, "sigmoid scores"),
        ({"linear_num_value_heads": 7}, "7 value heads cannot share 5 key heads"),
        ({"linear_key_head_dim": 512}, "linear_key_head_dim must be between 1 and 256"),
    ],
)
def test_what_snug_lacks_is_refused_by_name(changes, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(SMALL["qwen3_5_moe"], **changes)


def test_a_model_without_any_attention_layer_needs_no_pages(tmp_path):
    folder = save_random(changed("qwen3_5", layer_types=["linear_attention"] * 2, use_cache=False), tmp_path)
    with LLM(folder, **OPTIONS) as llm:
        assert not llm.plan.device.items.get("kv_cache")
        assert_matches(folder, "float32", *exercise(llm, [1, 40], new_tokens=2))
