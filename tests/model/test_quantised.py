"""Each format as another library writes it, against transformers on what that library reads back."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoModelForCausalLM, DeepseekV3Config, Glm4MoeConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from snugllm import LLM, BadInputError
from snugllm.kernels.fp8 import FP8
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import MANY_PROMPTS, assert_matches, exercise, reference_logits, relative_error
from tests.support.writers import MATRICES, PATCHING_WRITERS, WRITERS, quantise

O_PROJ = "model.layers.1.self_attn.o_proj"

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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", WRITERS)
def test_format_matches_its_own_reader(originals, tmp_path, capsys, name, model, device):
    folder = quantise(originals[model], tmp_path / name, WRITERS[name]())
    plan = assert_matches_twin(folder, device)
    assert "no use" not in capsys.readouterr().err
    # It stays quantised: a little more than the file, for alignment.
    assert plan.device.items["weights"] < 1.1 * (folder / "model.safetensors").stat().st_size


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


@pytest.mark.parametrize("name", ["fp8-ragged-block", "fp8-tensor", "int4-asymmetric"])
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


def test_calibrated_activation_scales_give_way_and_those_of_the_cache_are_not_ignored(fp8, capsys):
    extra = {f"{O_PROJ}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    extra[f"{O_PROJ}.bias"] = torch.zeros(256)
    assert_matches_twin(rewrite(fp8, lambda tensors: tensors.update(extra)))
    assert "no use" not in capsys.readouterr().err
    with pytest.raises(BadInputError, match=r"k_scale.* Leave out --kv-cache-dtype"):
        load(fp8, kv_cache_dtype="fp8")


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache_is_half_the_size_and_changes_only_what_it_rounds(tmp_path, family, device):
    config = type(SMALL[family])(**SMALL[family].to_dict() | {"first_k_dense_replace": 9})
    folder = save_random(config, tmp_path)
    with load(folder, device, dtype="bfloat16") as llm:
        whole = llm.plan.device.items["kv_cache"]
    with load(folder, device, kv_cache_dtype="fp8") as llm:
        prompts, answers, logits = exercise(llm, [1, 5, 40], new_tokens=8)
        assert llm.plan.device.items["kv_cache"] == whole // 2

    def rounded(x):
        return x.to(FP8).float()

    def attention(module, query, key, value, *args, **kwargs):
        nope = getattr(config, "qk_nope_head_dim", 0)  # What a latent expands to is not rounded again.
        key = torch.cat([key[..., :nope], rounded(key[..., nope:])], dim=-1)
        return sdpa_attention_forward(module, query, key, value if nope else rounded(value), *args, **kwargs)

    AttentionInterface.register("rounding", attention)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounding").requires_grad_(False)
    for name, module in model.named_modules():
        if name.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda _, __, latent: rounded(latent))
    rows = [model(torch.tensor([p + a[:-1]])).logits[0, -len(a) :] for p, a in zip(prompts, answers, strict=True)]
    assert relative_error(logits, torch.cat(rows)) < 1e-2  # A value on the edge may round the other way.
    assert relative_error(logits, reference_logits(folder, torch.float32, prompts, answers)) > 2e-2
