"""An fp8 KV cache, with and without calibrated scales, against transformers with the same rounding."""

import statistics

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from snugllm import LLM, BadInputError
from snugllm.kernels.fp8 import FP8
from tests.support.checkpoints import changed, save_random
from tests.support.parity import exercise, reference_logits, relative_error

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def load(folder, device="cpu", **options):
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512}
    return LLM(folder, device=device, skip_tokenizer_init=True, **limits | options)


def save_with_scales(folder, family, stored, **changes):
    """`stored` has the scales by their names in the attention of layer 0. The other layers have none."""
    save_random(changed(family, first_k_dense_replace=9, **changes), folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.0.self_attn.{name}": torch.tensor(scale) for name, scale in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def rounded_logits(folder, prompts, answers, key_scale=1.0, value_scale=1.0):
    def rounded(x, scale, layer):
        scale = torch.tensor(scale if layer == 0 else 1.0).view(-1, 1, 1)
        return (x / scale).clamp(-448, 448).to(FP8).float() * scale

    def attention(module, query, key, value, *args, **kwargs):
        nope = getattr(module.config, "qk_nope_head_dim", 0)  # What a latent expands to is not rounded again.
        key = torch.cat([key[..., :nope], rounded(key[..., nope:], key_scale, module.layer_idx)], dim=-1)
        value = value if nope else rounded(value, value_scale, module.layer_idx)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("rounding", attention)
    AttentionMaskInterface.register("rounding", sdpa_mask)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounding", experts_implementation="eager")
    model.requires_grad_(False)
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.self_attn, "kv_a_layernorm"):
            norm = layer.self_attn.kv_a_layernorm
            norm.register_forward_hook(lambda _, __, latent, index=index: rounded(latent, key_scale, index))
    rows = [model(torch.tensor([p + a[:-1]])).logits[0, -len(a) :] for p, a in zip(prompts, answers, strict=True)]
    return torch.cat(rows)


@on_each_device
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache_is_half_the_size_and_changes_only_what_it_rounds(tmp_path, family, device):
    folder = save_with_scales(tmp_path, family, {})
    with load(folder, device, dtype="bfloat16") as llm:
        whole = llm.plan.device.items["kv_cache"]
    with load(folder, device, kv_cache_dtype="fp8") as llm:
        prompts, answers, logits = exercise(llm, [1, 5, 40], new_tokens=8)
        assert llm.plan.device.items["kv_cache"] == whole // 2
    assert relative_error(logits, rounded_logits(folder, prompts, answers)) < 1e-2  # An edge may round the other way.
    assert relative_error(logits, reference_logits(folder, torch.float32, prompts, answers)) > 2e-2


# The family, the stored scales, and those of keys and of values. Under 0.002, ordinary values saturate.
CALIBRATED = {
    "each-head": ("qwen3_moe", {"k_scale": [0.3, 0.002], "v_scale": [0.002, 7.0]}, [0.3, 0.002], [0.002, 7.0]),
    "modelopt": ("llama", {"k_proj.k_scale": 0.3, "v_proj.v_scale": 0.002}, 0.3, 0.002),
    "only-keys": ("minimax_m2", {"attn.k_scale": [0.002]}, 0.002, 1.0),
    "ring": ("mixtral_window", {"kv_scale": 0.002}, 0.002, 0.002),
    "latent": ("deepseek_v3", {"k_scale": 0.002, "v_scale": 9.0}, 0.002, None),
}


@on_each_device
@pytest.mark.parametrize("name", CALIBRATED)
def test_the_cache_holds_each_value_over_its_scale_and_saturates(tmp_path, capsys, name, device):
    family, stored, *scales = CALIBRATED[name]
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2} if name == "each-head" else {}
    folder = save_with_scales(tmp_path, family, stored, **heads)
    with load(folder, device, kv_cache_dtype="fp8") as llm:
        prompts, answers, logits = exercise(llm, [1, 5, 40], new_tokens=4)
    assert "no use" not in capsys.readouterr().err
    assert relative_error(logits, rounded_logits(folder, prompts, answers, *scales)) < 1e-2
    assert relative_error(logits, rounded_logits(folder, prompts, answers)) > 5e-2


def test_scales_for_a_4_bit_cache_are_not_applied_to_fp8(tmp_path):
    folder = save_with_scales(tmp_path, "llama", {"k_scale": 0.001})
    overrides = {"quantization_config": {"quant_method": "modelopt", "kv_cache_scheme": "NVFP4"}}
    with load(folder, kv_cache_dtype="fp8", hf_overrides=overrides) as llm:
        prompts, answers, logits = exercise(llm, [40], new_tokens=1)
    assert relative_error(logits, rounded_logits(folder, prompts, answers)) < 1e-2


@pytest.mark.parametrize("scale", [0.0, torch.nan])
def test_a_scale_that_is_not_positive_is_refused(tmp_path, scale):
    with pytest.raises(BadInputError, match=r"self_attn\.v_scale has a scale .* not a positive number"):
        load(save_with_scales(tmp_path, "llama", {"v_scale": scale}), kv_cache_dtype="fp8")


def test_an_fp8_cache_rounds_an_indexers_keys_too(tmp_path, monkeypatch):
    """A value at the edge between two of fp8's may round the other way and flip a choice, so the median row counts."""
    folder = save_with_scales(tmp_path, "deepseek_v32", {})
    with load(folder, kv_cache_dtype="fp8") as llm:
        prompts, answers, logits = exercise(llm, [40], new_tokens=4)

    def error():
        return statistics.median(map(relative_error, logits, rounded_logits(folder, prompts, answers)))

    with_exact_keys = error()
    monkeypatch.setattr(modeling_deepseek_v32, "prepare_indexer_keys", lambda keys, *_, **__: keys.to(FP8).float())
    assert error() < 1e-4 < with_exact_keys


def test_kimi_k3_takes_an_fp8_cache(tmp_path):
    folder = save_random(changed("kimi_k3"), tmp_path)
    with load(folder, kv_cache_dtype="fp8") as llm:
        prompts, answers, logits = exercise(llm, [40], new_tokens=4)
    errors = map(relative_error, logits, reference_logits(folder, torch.float32, prompts, answers))
    assert 1e-4 < statistics.median(errors) < 3e-2
