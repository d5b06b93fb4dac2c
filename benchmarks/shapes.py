"""The sizes and formats of published models, as configs for random weights."""

import copy
import json
from pathlib import Path
from typing import Any

from empty_gguf import save_gguf
from gguf import GGMLQuantizationType

_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "dtype": "bfloat16",
}
_GLM = {"moe_intermediate_size": 1536, "max_position_embeddings": 202752, "rope_theta": 1e6, "dtype": "bfloat16"}
_PER_CHANNEL = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(48))],
}
_GROUPS_OF_32 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _GROUPS_OF_32}},
}
_QWEN35_35B = {
    "model_type": "qwen3_5_moe",
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "dtype": "bfloat16",
    },
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
    "dtype": "bfloat16",
}
_GEMMA4_26B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "layer_types": 5 * (5 * ["sliding_attention"] + ["full_attention"]),
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
}


def _four_bit_floats(name: str, group: int) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": group}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return _INT4 | {"format": f"{name}-pack-quantized", "config_groups": groups}


_SPARSE = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "dtype": "bfloat16",
    "quantization_config": _FP8,
}
_DEEPSEEK_V32 = _SPARSE | {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "max_position_embeddings": 163840,
}
_GLM_53 = _SPARSE | {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "max_position_embeddings": 1048576,
}
_KIMI_K3 = {
    "model_type": "kimi_k3",
    "dtype": "bfloat16",
    "text_config": {
        "vocab_size": 163840,
        "hidden_size": 7168,
        "intermediate_size": 33792,
        "num_hidden_layers": 93,
        "attn_res_block_size": 12,
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "linear_attn_config": {
            "kda_layers": [layer for layer in range(1, 93) if layer % 4],
            "num_heads": 96,
            "head_dim": 128,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "num_attention_heads": 96,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_output_gate": True,
        "first_k_dense_replace": 1,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "max_position_embeddings": 1048576,
        "quantization_config": _four_bit_floats("mxfp4", 32) | {"ignore": [r"re:(?!.*\.experts\.)"]},
    },
}
_DEEPSEEK_V4_FLASH = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "compress_ratios": [0, 0, *21 * (4, 128)],
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 1048576,
    "quantization_config": _FP8,
}
_GLM_UNQUANTISED = [
    *("lm_head", "indexer", "kv_b_proj"),
    *(f"{each}_proj" for each in ("q", "k", "v", "b", "f_a", "f_b", "g_a", "g_b")),
    *(f"layers.{layer}.self_attn.o_proj" for layer in range(45) if layer % 4 != 3),
]
_GLM_53_FLASH = _SPARSE | {
    "model_type": "glm5_next_text",
    "vocab_size": 154880,
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_kpool": 4,
    "n_routed_experts": 288,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1048576,
    "quantization_config": _FP8 | {"modules_to_not_convert": _GLM_UNQUANTISED},
}
_FLASH_NEXT = {
    **_QWEN35_35B["text_config"],
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_head_dim": 128,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1_000_000,  # This is a twentieth of the published table, which takes 95 GiB.
    "eos_token_id": 248044,
}

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": _QWEN3_30B,
    "Qwen3-30B-A3B-FP8": _QWEN3_30B | {"quantization_config": _FP8},
    "Qwen3-30B-A3B-int4": _QWEN3_30B | {"quantization_config": _INT4},
    "Qwen3-30B-A3B-MXFP4": _QWEN3_30B | {"quantization_config": _four_bit_floats("mxfp4", 32)},
    "Qwen3-30B-A3B-NVFP4": _QWEN3_30B | {"quantization_config": _four_bit_floats("nvfp4", 16)},
    "Qwen3-30B-A3B-Q4_K": _QWEN3_30B,
    "Qwen3.5-35B-A3B": _QWEN35_35B,
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "gemma-4-26B-A4B": _GEMMA4_26B,
    "DeepSeek-V3.2": _DEEPSEEK_V32,
    "GLM-5.3-FP8": _GLM_53,
    "Kimi-K3": _KIMI_K3,
    "DeepSeek-V4-Flash": _DEEPSEEK_V4_FLASH,
    "GLM-5.3-Flash": _GLM_53_FLASH,
    "Qwen3.8-Flash-Next": _FLASH_NEXT,
    "GLM-4.7-Flash": _GLM
    | {"model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240}
    | {"num_hidden_layers": 47, "num_attention_heads": 20, "n_routed_experts": 64, "num_experts_per_tok": 4}
    | {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
    | {"architectures": ["Glm4MoeLiteForCausalLM"], "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    | {"num_nextn_predict_layers": 1},
    "GLM-4.7-FP8": _GLM
    | {"model_type": "glm4_moe", "vocab_size": 151552, "hidden_size": 5120, "intermediate_size": 12288}
    | {"num_hidden_layers": 92, "first_k_dense_replace": 3, "n_routed_experts": 160, "num_experts_per_tok": 8}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True}
    | {"use_qk_norm": True, "routed_scaling_factor": 2.5}
    | {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": _PER_CHANNEL},
        }
    },
}
_GGUF_TYPES = {"Qwen3-30B-A3B-Q4_K": GGMLQuantizationType.Q4_K}


def vocab_size(name: str) -> int:
    return int(MODELS[name].get("text_config", MODELS[name])["vocab_size"])


def save_config(name: str, folder: str | Path, layers: int | None = None, **changes: Any) -> None:
    config = copy.deepcopy(MODELS[name])
    text = config.get("text_config", config)
    text.update(changes)
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    if name in _GGUF_TYPES:
        save_gguf(config, _GGUF_TYPES[name], Path(folder, f"{name}.gguf"))
    else:
        Path(folder, "config.json").write_text(json.dumps(config))


def save_drafter_config(name: str, method: str, folder: Path, layers: int | None = None) -> None:
    """Describe a drafter with the model's sizes of attention, and MLPs of three times its hidden size."""
    model = MODELS[name].get("text_config", MODELS[name])
    shared = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    config = {field: model[field] for field in (*shared, "max_position_embeddings") if field in model}
    config |= {"dtype": "bfloat16", "intermediate_size": 3 * model["hidden_size"]}
    if method == "eagle3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
        config |= {"draft_vocab_size": 32000, "norm_before_residual": True}
    else:
        depth = layers or model["num_hidden_layers"]
        read_layers = sorted({fifth * depth // 5 for fifth in range(5)})
        config |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 8}
        config |= {"block_size": 16, "dflash_config": {"mask_token_id": 0, "target_layer_ids": read_layers}}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
