import pytest
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

from snugllm import LLM, BadInputError
from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisation import read_quantisation
from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from tests.support.checkpoints import SMALL, SMOLLM2


def read(fields):
    return read_quantisation(Config({"quantization_config": fields}, "config.json"))


def preset(name, layout, ignore=(), **weights):
    groups = {"group_0": preset_name_to_scheme(name, ["Linear"])}
    fields = QuantizationConfig(config_groups=groups, format=layout, ignore=list(ignore)).model_dump(mode="json")
    fields["config_groups"]["group_0"]["weights"] |= weights
    return fields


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
    ],
)
def test_usual_schemes_are_read(fields, name):
    assert read(fields).format_of(["model.layers.0.mlp.up_proj.weight"]).name == name


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (preset("NVFP4", "nvfp4-pack-quantized"), "NVFP4"),
        (preset("MXFP4", "mxfp4-pack-quantized"), "MXFP4"),
        (preset("W8A8", "int-quantized"), "8-bit int"),
        (preset("W8A16", "pack-quantized"), "8-bit int"),
        (preset("W4A16", "pack-quantized", actorder="group"), "activation reordering"),
        (preset("W4A16", "pack-quantized", actorder=True), "activation reordering"),
        (preset("W4A16", "pack-quantized", group_size=48), "groups of 48"),
        (preset("W4A16", "marlin-24"), "marlin-24"),
        (preset("W4A16", "pack-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (preset("W4A16", "pack-quantized", ["re:("]), "no regular expression"),
        (preset("FP8", "float-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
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
    ],
)
def test_without_weights_the_configs_exceptions_count(fields):
    modules = ("mlp.gate", "mlp.gate_proj", "self_attn.q_proj")
    assert [read(fields).format_of([f"model.layers.0.{m}.weight"]).kind == "plain" for m in modules] == [
        True,
        False,
        True,
    ]


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\x03")
    for name in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(BadInputError, match="is GGUF"):
            find_model(str(name)).config(None)
    SMALL["llama"].save_pretrained(tmp_path)
    with pytest.raises(BadInputError, match="is GGUF"):
        list_tensors(find_model(str(tmp_path)))


def test_a_scheme_in_a_file_of_its_own_is_refused_by_name(tmp_path):
    SMALL["llama"].save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(BadInputError, match="ModelOpt to NVFP4"):
        LLM(tmp_path)


@pytest.mark.hub
def test_a_tensor_that_a_hub_model_lacks_is_named_before_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BadInputError, match=r"needs the tensor model\.layers\.30\."):
        LLM(SMOLLM2, device="cpu", hf_overrides={"num_hidden_layers": 31})
    assert not list(tmp_path.rglob("*.safetensors"))
