"""Each format as another library writes it, against transformers on what that library reads back."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config, Glm4MoeConfig

from snugllm import LLM, BadInputError
from snugllm.kernels.fp8 import FP8
from snugllm.spec.placement import Offload
from tests.support.checkpoints import SMALL, save_random
from tests.support.offload import planning_with
from tests.support.parity import MANY_PROMPTS, assert_matches, exercise
from tests.support.writers import MATRICES, PATCHING_WRITERS, WRITERS, Writer, modelopt, quantise, respelt

O_PROJ = "model.layers.1.self_attn.o_proj"
WITH_HEAD = rf"{MATRICES}|lm_head"

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

# Blocks of 128 tile some matrices, straddle the joins of others, and do not fit the rest.
SIZES = {"hidden_size": 256, "intermediate_size": 160, "moe_intermediate_size": 128, "num_hidden_layers": 2}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 256, "qk_nope_head_dim": 20, "v_head_dim": 44, "num_key_value_heads": 4}
MODELS = {
    "latent": DeepseekV3Config(**SMALL["deepseek_v3"].to_dict() | SIZES | LATENT | {"num_attention_heads": 4}),
    "grouped": Glm4MoeConfig(**SMALL["glm4_moe"].to_dict() | SIZES | {"num_attention_heads": 8, "head_dim": 16}),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: save_random(config, tmp_path_factory.mktemp(name)) for name, config in MODELS.items()}


def load(folder, device="cpu", **options):
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512}
    return LLM(folder, device=device, skip_tokenizer_init=True, **limits | options)


def assert_matches_twin(folder, device="cpu"):
    with load(folder, device) as llm:
        assert set(llm.plan.weight_formats) > {"unquantised"}
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
        return llm.plan


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@on_each_device
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", WRITERS)
def test_format_matches_its_own_reader(originals, tmp_path, capsys, name, model, device):
    folder = quantise(originals[model], tmp_path / name, WRITERS[name]())
    plan = assert_matches_twin(folder, device)
    assert "no use" not in capsys.readouterr().err
    # It stays quantised: a little more than the file, for alignment.
    assert plan.device.items["weights"] < 1.1 * (folder / "model.safetensors").stat().st_size


def assert_the_config_alone_plans_alike(folder, plan, device="cpu"):
    with load(folder, device, load_format="dummy") as llm:
        assert llm.plan.weight_formats == plan.weight_formats
        assert llm.plan.device.items["weights"] == plan.device.items["weights"]
        assert exercise(llm, [20], new_tokens=1)[2].isfinite().all()


@pytest.mark.parametrize("algorithm", ["FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP4", "MXFP8"])
def test_modelopts_spellings(originals, tmp_path, algorithm):
    assert_matches_twin(quantise(originals["grouped"], tmp_path / "model", modelopt(algorithm)))


def test_mxfp8_as_a_method_of_its_own(originals, tmp_path):
    def change(stored):
        stored["weight_scale_inv"] = stored.pop("weight_scale")

    writer = respelt(WRITERS["mxfp8"](), change, {"quant_method": "mxfp8"})
    assert_matches_twin(quantise(originals["grouped"], tmp_path / "model", writer))


@on_each_device
def test_nvfp4_experts_in_host_memory(originals, tmp_path, device):
    folder = quantise(originals["grouped"], tmp_path / "model", WRITERS["nvfp4"]())
    with planning_with(Offload(gpu_experts=2, stream_threshold=20, stream_buffer=200_000)):
        assert_matches_twin(folder, device)


@on_each_device
def test_modelopt_mixes_formats_that_share_names_and_says_so_in_its_own_file(originals, tmp_path, device):
    writer = Writer(None, modelopt("NVFP4").write, (("self_attn", modelopt("FP8")),))
    folder = quantise(
        originals["grouped"], tmp_path / "model", writer, r"(self_attn.*proj|\.experts.*|lm_head)\.weight"
    )
    layers = {f"model.layers.{index}.self_attn": {"quant_algo": "FP8"} for index in range(2)}
    layers |= {name: {"quant_algo": "NVFP4", "group_size": 16} for name in ("model.layers.1.mlp.experts", "lm_head")}
    fields = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    plan = assert_matches_twin(folder, device)
    assert set(plan.weight_formats) == {"unquantised", "fp8 per tensor", "NVFP4"}
    assert_the_config_alone_plans_alike(folder, plan, device)


@on_each_device
def test_compressed_tensors_mixes_formats_that_share_names(originals, tmp_path, device):
    targets = {"int4": "Linear", "mxfp4": r"re:.*\.experts\.", "mxfp8": "re:.*k_proj", "nvfp4": "lm_head"}
    writers = {name: WRITERS[name]() for name in targets}
    groups = {
        name: writer.config["config_groups"]["group_0"]
        | {"targets": [targets[name]], "format": writer.config["format"]}
        for name, writer in writers.items()
    }
    config = writers["int4"].config | {"format": "mixed-precision", "config_groups": groups}
    exceptions = tuple((targets[name].removeprefix("re:"), writers[name]) for name in ("mxfp4", "mxfp8", "nvfp4"))
    writer = Writer(config, writers["int4"].write, exceptions)
    folder = quantise(originals["grouped"], tmp_path / "model", writer, WITH_HEAD)
    plan = assert_matches_twin(folder, device)
    assert set(plan.weight_formats) == {"unquantised", "int4", "MXFP4", "MXFP8", "NVFP4"}
    assert_the_config_alone_plans_alike(folder, plan, device)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp8-block-ue8m0", torch.uint8),
        ("fp8-block-ue8m0", torch.float32),
        ("mxfp4", torch.float8_e8m0fnu),
        ("mxfp8", torch.float32),
    ],
    ids=str,
)
def test_ue8m0_scales_in_each_type(originals, tmp_path, name, dtype):
    def change(stored):
        (suffix,) = (suffix for suffix in stored if "scale" in suffix)
        assert stored[suffix].dtype in {torch.uint8, torch.float8_e8m0fnu} - {dtype}
        exponents = stored[suffix].view(torch.float8_e8m0fnu)
        stored[suffix] = exponents.view(dtype) if dtype.itemsize == 1 else exponents.to(dtype)

    assert_matches_twin(quantise(originals["grouped"], tmp_path / name, respelt(WRITERS[name](), change)))


@pytest.mark.parametrize(
    ("name", "scales", "cause"),
    [
        ("mxfp4", torch.full((256, 4), 3.0), "not powers of two"),
        ("nvfp4", torch.full((256, 8), -1.0).to(FP8), "negative scales"),
    ],
    ids=["mxfp4", "nvfp4"],
)
def test_scales_that_a_codec_cannot_hold_are_refused(originals, tmp_path, name, scales, cause):
    folder = quantise(originals["grouped"], tmp_path / name, WRITERS[name]())
    with pytest.raises(BadInputError, match=rf"{O_PROJ}\.weight_scale has .*{cause}"):
        load(rewrite(folder, lambda tensors: tensors.update({f"{O_PROJ}.weight_scale": scales})))


@pytest.mark.parametrize(("stored", "declared"), [("mxfp4", "int4"), ("int4", "mxfp4")])
def test_a_format_is_never_read_as_another_with_its_names(originals, tmp_path, stored, declared):
    writer = Writer(WRITERS[declared]().config, WRITERS[stored]().write)
    with pytest.raises(BadInputError, match=r"weight_packed .* is (U8|I32)"):
        load(quantise(originals["grouped"], tmp_path / stored, writer))


@on_each_device
@pytest.mark.parametrize("model", MODELS)
def test_fp8_on_loading_is_like_a_checkpoint_in_fp8(originals, tmp_path, model, device):
    written = quantise(originals[model], tmp_path / "fp8", WRITERS["fp8-channel"]())
    with load(originals[model], device, quantization="fp8") as llm:
        assert_matches(written / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
        weights = llm.plan.device.items["weights"]
    with load(written, device, quantization="fp8") as llm:
        assert llm.plan.device.items["weights"] == weights


def test_fp8_on_loading_refuses_a_checkpoint_in_another_format(originals):
    with pytest.raises(BadInputError, match=r"--quantization fp8 .* has AWQ int4 weights"):
        load(originals["grouped"], quantization="fp8", hf_overrides={"quantization_config": {"quant_method": "awq"}})


def swap_sevens_and_eights(tensors):
    """Gives symmetric GPTQ the zeros that the other kind of writer stores."""
    for name, tensor in tensors.items():
        if name.endswith("qzeros"):
            assert tensor.view(torch.uint8).unique().tolist() in ([0x77], [0x88])
            tensors[name] = ~tensor


def test_awq_and_gptq_match_their_own_readers(originals, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.support.writers", originals["latent"], tmp_path, *PATCHING_WRITERS], check=True
    )
    for name in PATCHING_WRITERS:
        assert_matches_twin(tmp_path / name)

    for name in ("gptq-symmetric", "gptq-v2-symmetric"):
        assert_matches_twin(rewrite(tmp_path / name, swap_sevens_and_eights))

    def mix_sevens_and_eights(tensors):
        for name in tensors:
            if name.endswith("qzeros"):
                tensors[name].fill_(0x78787878)

    assert_matches_twin(rewrite(tmp_path / "gptq-symmetric", mix_sevens_and_eights))

    module = "model.layers.1.self_attn.q_a_proj"
    with pytest.raises(BadInputError, match=rf"needs the tensor {module}\.scales"):
        load(rewrite(tmp_path / "awq", lambda tensors: tensors.pop(f"{module}.scales")))

    def reorder(tensors):
        name = f"{module}.g_idx"
        tensors[name] = tensors[name].flip(0)

    with pytest.raises(BadInputError, match="activation reordering"):
        load(rewrite(tmp_path / "gptq", reorder))


@pytest.mark.parametrize("name", ["fp8-ragged-block", "fp8-tensor", "int4-asymmetric", "nvfp4"])
def test_stacked_experts(tmp_path, name):
    original = save_random(MODELS["grouped"], tmp_path / "original", save_original_format=False)
    folder = quantise(original, tmp_path / name, WRITERS[name]())
    assert any(key.endswith("experts.gate_up_proj_scale") for key in load_file(folder / "model.safetensors"))
    assert_matches_twin(folder)


@pytest.mark.parametrize(
    "matrices",
    [r"experts\.\d.*weight$", r"(k_proj|\.down_proj|mlp\.gate|lm_head)\.weight$"],
    ids=["routed-experts", "scattered"],
)
@pytest.mark.parametrize("name", ["fp8-channel", "int4"])
def test_the_checkpoints_scales_decide_and_not_the_configs_list(originals, tmp_path, name, matrices):
    writer = WRITERS[name]()
    writer.config["ignore"] = ["lm_head", "re:.*down_proj"]
    assert_matches_twin(quantise(originals["grouped"], tmp_path / name, writer, matrices))


def test_bfloat16_activations_with_bfloat16_scales(tmp_path):
    original = save_random(MODELS["latent"], tmp_path / "original", dtype=torch.bfloat16)
    folder = quantise(original, tmp_path / "int4", WRITERS["int4"]())
    with load(folder, max_num_seqs=20, kv_cache_tokens=2048) as llm:
        assert_matches(folder / "decoded", "bfloat16", *exercise(llm, MANY_PROMPTS, new_tokens=20))


@pytest.fixture
def fp8(originals, tmp_path):
    return quantise(originals["grouped"], tmp_path / "fp8", WRITERS["fp8-tensor"]())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(f"{O_PROJ}.weight_scale"), rf"{O_PROJ}\.weight .* is F8_E4M3"),
        (
            lambda t: t.pop("model.layers.1.mlp.experts.3.up_proj.weight_scale"),
            r"3\.up_proj\.weight_scale, and .* lacks",
        ),
        (lambda t: t.update({f"{O_PROJ}.weight_scale": torch.ones(2, 2)}), r"weight_scale .* shape \[2, 2\]"),
        (lambda t: t.update({f"{O_PROJ}.weight_global_scale": torch.ones(1)}), "weight_global_scale.* would be wrong"),
        (lambda t: t.update({"lm_head.weight_scale_inv": torch.ones(1)}), "weight_scale_inv.* would be wrong"),
        (lambda t: t.update({"model.layers.0.mlp.act_fn.scales": torch.ones(1)}), "act_fn.scales.* would be wrong"),
        (lambda t: t.update({f"{O_PROJ}.bias": torch.ones(256)}), "o_proj.bias.* would be wrong"),
    ],
    ids=["no-scale", "one-expert", "shape", "second-scale", "plain-with-scale", "activation", "bias"],
)
def test_nothing_loads_with_its_scales_ignored(fp8, change, cause):
    with pytest.raises(BadInputError, match=cause):
        load(rewrite(fp8, change))


def test_quantised_weights_without_their_config_are_refused(fp8):
    with pytest.raises(BadInputError, match="F8_E4M3"):
        load(fp8, hf_overrides={"quantization_config": None})


def test_calibrated_activation_scales_give_way_and_so_do_those_of_a_cache_that_is_not_fp8(fp8, capsys):
    extra = {f"{O_PROJ}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    extra[f"{O_PROJ}.bias"] = torch.zeros(256)
    assert_matches_twin(rewrite(fp8, lambda tensors: tensors.update(extra)))
    assert "no use" not in capsys.readouterr().err


def test_kimi_k25_is_its_text_model_whatever_else_the_checkpoint_holds(originals, tmp_path, capsys):
    folder = quantise(originals["latent"], tmp_path / "k25", WRITERS["int4"](), r"experts\.\d.*" + MATRICES)
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2", "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))

    def as_published(tensors):
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(2, 2).to(FP8)
        tensors["model.layers.2.eh_proj.weight_scale"] = torch.ones(1)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(1)
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})
        tensors.update({"vision_tower.patch_embed.weight": torch.ones(1), "mm_projector.proj.0.bias": torch.ones(1)})

    assert_matches_twin(rewrite(folder, as_published))
    assert "no use" not in capsys.readouterr().err
