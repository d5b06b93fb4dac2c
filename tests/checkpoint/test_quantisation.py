import json
from dataclasses import replace

import pytest
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

from snugllm import LLM, BadInputError
from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisation import read_quantisation
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from tests.support.checkpoints import SMALL, SMOLLM2


def read(fields):
    return read_quantisation(Config({"quantization_config": fields}, "config.json"))


def preset(name, layout, ignore=(), **weights):
    groups = {"group_0": preset_name_to_scheme(name, ["Linear"])}
    fields = QuantizationConfig(config_groups=groups, format=layout, ignore=list(ignore)).model_dump(mode="json")
    fields["config_groups"]["group_0"]["weights"] |= weights
    return fields


def modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **fields}


def mixed(**algorithms):
    layers = {f"model.layers.0.{module}": {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (preset("FP8", "float-quantized"), "fp8 per tensor"),
        (preset("FP8_DYNAMIC", "float-quantized"), "fp8 per channel"),
        (preset("FP8_BLOCK", "float-quantized"), "fp8 in 128x128 blocks"),
        (preset("W4A16", "pack-quantized", actorder="weight"), "int4"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8 per tensor"),
        ({"quant_method": "awq", "version": "GEMM"}, "AWQ int4"),
        ({"quant_method": "gptq", "desc_act": True, "static_groups": True}, "GPTQ int4"),
        (preset("NVFP4", "nvfp4-pack-quantized"), "NVFP4"),
        (preset("MXFP4", "mxfp4-pack-quantized"), "MXFP4"),
        (preset("W4AFP8", "pack-quantized"), "int4"),
        ({"quant_method": "mxfp8"}, "MXFP8"),
        (modelopt("W4A16_NVFP4"), "NVFP4"),
        ({"quantization": {"quant_algo": "FP8"}}, "fp8 per tensor"),
        ({"quant_method": "auto-round", "backend": "auto_round:auto_awq"}, "AWQ int4"),
    ],
)
def test_usual_schemes_are_read(fields, name):
    assert read(fields).format_of(["model.layers.0.mlp.up_proj.weight"]).name == name


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (preset("NVFP4", "nvfp4-pack-quantized", group_size=32), "4-bit float .* of 32"),
        (preset("MXFP4", "mxfp6-pack-quantized", num_bits=6), "6-bit float"),
        (preset("W8A8", "int-quantized"), "8-bit int"),
        (preset("W8A16", "pack-quantized"), "8-bit int"),
        (preset("W4A16", "pack-quantized", actorder="group"), "activation reordering"),
        (preset("W4A16", "pack-quantized", actorder=True), "activation reordering"),
        (preset("W4A16", "pack-quantized", group_size=48), "groups of 48"),
        (preset("W4A16", "marlin-24"), "marlin-24"),
        (preset("W4A16", "pack-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (preset("W4A16", "pack-quantized", ["re:("]), "no regular expression"),
        (preset("FP8", "float-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "quark"}, "quark"),
        (modelopt("NVFP4_AWQ"), "ModelOpt's NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "NVFP4 in groups of 32"),
        (mixed(mlp="W4A8_AWQ", self_attn="FP8"), r"W4A8_AWQ for model\.layers\.0\.mlp"),
        ({"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 8}}}, "8-bit int AutoRound for lm_head"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp AutoRound"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "packing mlx"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "gptq", "desc_act": True}, "activation reordering"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "dynamic": {"+:.*o_proj": {"bits": 8}}}, "bits 8 for some modules"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_schemes_are_refused_by_name(fields, cause):
    with pytest.raises(BadInputError, match=cause):
        read(fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"quant_method": "fp8", "modules_to_not_convert": ["mlp.gate", "model.layers.*.self_attn"]},
        {"quant_method": "gptq", "dynamic": {"-:.*gate$": {}, "-:.*attn.*": {}}},
        preset("FP8", "float-quantized", ["model.layers.0.mlp.gate", "re:.*self_attn.*"]),
        modelopt("NVFP4", ignore=["*.mlp.gate", "model.layers.0.self_attn*"]),
        {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.mlp.gate", "*self_attn*"]}},
        {
            "quant_method": "auto-round",
            "extra_config": {"model.layers.0.mlp.gate": {"bits": 16}, ".*attn": {"bits": 16}},
        },
    ],
)
def test_without_weights_the_configs_exceptions_count(fields):
    modules = ("mlp.gate", "mlp.gate_proj", "self_attn.q_proj")
    assert [read(fields).format_of([f"model.layers.0.{m}.weight"]).kind == "plain" for m in modules] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("fields", "is_quantised"),
    [
        (preset("FP8", "float-quantized", ["lm_head"]), False),
        (preset("FP8", "float-quantized", ["re:.*gate$"]), True),
        (preset("FP8", "float-quantized"), False),
        (modelopt("NVFP4", ignore=["model.embed_tokens"]), True),
        (modelopt("FP8"), False),
        ({"quant_method": "gptq", "lm_head": True}, True),
        ({"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 4}}}, True),
    ],
)
def test_without_weights_the_head_is_quantised_only_if_the_config_says_so(fields, is_quantised):
    assert (read(fields).format_of(["lm_head.weight"], usually_quantised=False).kind != "plain") == is_quantised


@pytest.mark.parametrize(
    "fields",
    [
        {"quant_method": "w4afp8"},
        {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}},
        mixed(mlp="W4A8_AWQ", self_attn="FP8_BLOCK_SCALES"),
    ],
)
def test_w4afp8_has_int4_only_in_routed_experts(fields):
    modules = ("experts.0.up_proj", "shared_experts.up_proj")
    assert [read(fields).format_of([f"model.layers.0.mlp.{each}.weight"]).kind for each in modules] == ["int4", "fp8"]


def test_exceptions_may_have_the_names_of_a_larger_model():
    quantisation = read(modelopt("NVFP4", ignore=["language_model.model.layers.0*"]))
    quantisation = replace(quantisation, renamed=(("language_model.", ""),))
    kinds = [quantisation.format_of([f"model.layers.{index}.mlp.up_proj.weight"]).kind for index in range(2)]
    assert kinds == ["plain", "nvfp4"]


@pytest.mark.parametrize(
    "section", [None, {"quant_method": "modelopt"}, {"quant_algo": None, "quant_method": "modelopt"}]
)
def test_modelopts_own_file_counts_where_the_config_names_no_algorithm(tmp_path, section):
    config = SMALL["llama"].to_dict() | {"quantization_config": section}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    plan = Startup(tmp_path, Options(device="cpu", skip_tokenizer_init=True)).review()
    assert "fp8 per tensor" in plan.to_json()["weight_formats"]


def test_a_scheme_in_a_file_of_its_own_is_refused_by_name(tmp_path):
    SMALL["llama"].save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A16_AWQ"}}')
    with pytest.raises(BadInputError, match=r"hf_quant_config\.json asks for ModelOpt's W4A16_AWQ"):
        LLM(tmp_path)


@pytest.mark.hub
def test_a_tensor_that_a_hub_model_lacks_is_named_before_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BadInputError, match=r"needs the tensor model\.layers\.30\."):
        LLM(SMOLLM2, device="cpu", hf_overrides={"num_hidden_layers": 31})
    assert not list(tmp_path.rglob("*.safetensors"))
