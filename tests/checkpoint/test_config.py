import json

import pytest
from huggingface_hub import constants

from snugllm import BadInputError, SnugError
from snugllm.checkpoint.source import find_model
from snugllm.model.families import read_model
from tests.support.checkpoints import SMALL, SMOLLM2, spec_of

CONFIG = SMALL["qwen3_moe"]


def read(tmp_path, content, overrides=None):
    (tmp_path / "any-name.json").write_bytes(content)
    return read_model(find_model(str(tmp_path / "any-name.json")).config(overrides))


def old_spelling():
    fields = CONFIG.to_dict() | {"torch_dtype": "bfloat16", "rope_theta": 50000, "rope_scaling": None, "num_experts": 7}
    return {name: fields[name] for name in fields.keys() - {"dtype", "rope_parameters", "num_local_experts"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_old_spellings_and_windows_files_read_the_same(tmp_path, encoding):
    text = json.dumps(old_spelling(), indent=1).replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding)) == spec_of(CONFIG)


@pytest.mark.parametrize("fields", [old_spelling(), CONFIG.to_dict()], ids=["old", "new"])
@pytest.mark.parametrize(
    "overrides",
    [{"num_experts": 5, "rope_theta": 7.0}, {"num_local_experts": 5, "rope_parameters": {"rope_theta": 7.0}}],
    ids=["old", "new"],
)
def test_an_override_wins_in_either_spelling(tmp_path, fields, overrides):
    model = read(tmp_path, json.dumps(fields).encode(), overrides)
    assert (model.moe.experts, model.layers[1].sublayers[0].block.rope.theta) == (5, 7.0)


@pytest.mark.parametrize("fields", [old_spelling(), CONFIG.to_dict()], ids=["old", "new"])
@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("theta", [{}, {"rope_theta": 7.0}], ids=["kept", "changed"])
def test_adding_yarn_lengthens_the_context_and_loses_no_theta(tmp_path, fields, section, theta):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    model = read(tmp_path, json.dumps(fields).encode(), {section: yarn | theta})
    rope = model.layers[0].sublayers[0].block.rope
    assert (rope.theta, rope.scaling.factor, model.max_positions) == (theta.get("rope_theta", 50000), 4, 16384)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "architecture mamba.*llama, minimax_m2, mixtral"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size cannot be 'wide'"),
        ({"num_attention_heads": 0}, "num_attention_heads must be between"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be between"),
        ({"num_key_value_heads": 2}, "3 attention heads cannot share 2"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok must be between 1 and 7"),
        ({"quantization_config": {"quant_method": "gguf"}}, "gguf quantisation"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rotary scaling"),
        ({"partial_rotary_factor": 0.25, "rope_parameters": None}, "even width within a head of 12, not 3"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e308}}, "factor must be above 0 and at most"),
        ({"model_type": "deepseek_v3", "qk_nope_head_dim": None}, "qk_nope_head_dim is missing"),
        ({"model_type": "glm4_moe", "n_group": 2}, "7 experts do not make 2 equal groups"),
        ({"model_type": "glm4_moe", "n_routed_experts": 6, "n_group": 3}, "fewer than num_experts_per_tok"),
        ({"model_type": "glm4_moe", "scoring_func": "tanh"}, "tanh scores"),
        ({"model_type": "kimi_k25"}, "text_config is missing"),
        ({"hidden_act": "gelu"}, "activation gelu"),
    ],
    ids=str,
)
def test_a_bad_or_unsupported_field_is_named(change, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(CONFIG, **change)


@pytest.mark.parametrize("content", [b"", b"[]", b"{", b"\xff\xfe\x00", b"[" * 100_000], ids=lambda c: repr(c[:4]))
def test_a_file_that_is_no_config_is_named(tmp_path, content):
    with pytest.raises(BadInputError, match=r"any-name\.json"):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["./nowhere", "/no/such/folder", "nowhere", ""])
def test_a_missing_folder_is_not_sought_on_the_hub(name):
    with pytest.raises(BadInputError, match="no folder"):
        find_model(name)


@pytest.mark.hub
def test_offline_only_cached_models_open(monkeypatch):
    find_model(SMOLLM2).config(None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_model(find_model(SMOLLM2).config(None)).family == "llama"
    assert find_model(SMOLLM2).file("no-such-file") is None
    with pytest.raises(SnugError, match=r"Cannot fetch config\.json of nobody/nothing"):
        find_model("nobody/nothing").config(None)
