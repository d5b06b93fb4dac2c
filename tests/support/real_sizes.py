"""These configs have the widths, depths and formats of published models, and transformers' defaults for the rest."""

import json

from transformers import (
    DeepseekV3Config,
    DeepseekV4Config,
    DeepseekV32Config,
    Glm4MoeLiteConfig,
    Glm5NextTextConfig,
    GlmMoeDsaConfig,
    GptOssConfig,
    MixtralConfig,
    Qwen3_5MoeTextConfig,
    Qwen3NextConfig,
    Qwen4ExpTextConfig,
)

from tests.support import kimi_k3
from tests.support.checkpoints import REAL_WIDTH
from tests.support.published import FORMATS, WIDTHS


def _whole(config, *, layers, context, weights="bf16", **sizes):
    return config | {
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "max_position_embeddings": context,
        "quantization_config": FORMATS[weights],
        **sizes,
    }


_QWEN3 = REAL_WIDTH["qwen3_moe"].to_dict()
_GPT_OSS = GptOssConfig().to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
_KIMI_K2_INT4 = _whole(WIDTHS["Kimi-K2"], layers=61, context=131072, weights="int4-experts")
_EXPERTS_IN_NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "ignore": ["language_model.lm_head", "language_model.model.layers.0*", "*.self_attn*", "*.shared_experts*"],
}
_QWEN35 = {
    "model_type": "qwen3_5_moe",
    "text_config": _whole(Qwen3_5MoeTextConfig().to_dict(), layers=40, context=262144),
}
_QWEN36_LAYERS = {
    f"model.language_model.layers.{layer}.{module}": {"quant_algo": algorithm}
    for layer in range(40)
    for module, algorithm in (
        ("self_attn", "FP8"),
        ("linear_attn.in_proj_qkv", "FP8"),
        ("linear_attn.in_proj_z", "FP8"),
        ("linear_attn.out_proj", "FP8"),
        ("mlp.experts", "W4A16_NVFP4"),
        ("mlp.shared_expert", "W4A16_NVFP4"),
    )
} | {"lm_head": {"quant_algo": "W4A16_NVFP4"}}
_GEMMA4 = {
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "text_config": _whole(
        REAL_WIDTH["gemma4"].to_dict(),
        layers=30,
        context=262144,
        vocab_size=262144,
        num_experts=128,
        layer_types=None,
        per_layer_config=None,
        num_global_key_value_heads=2,
    ),
}
_GEMMA4_UNQUANTISED = [
    "lm_head",
    *(f"model.language_model.layers.*.{part}*" for part in ("mlp", "router", "self_attn")),
]
_GLM53 = GlmMoeDsaConfig(index_topk_freq=4, index_skip_topk_offset=3).to_dict()
_KIMI_K3 = kimi_k3.KimiK3Config(dtype="bfloat16", quantization_config=kimi_k3.MXFP4)
_KIMI_K31_INDEXER = {
    "dsa_layers": _KIMI_K3.text["linear_attn_config"]["full_attn_layers"],
    "index_num_heads": 32,
    "index_head_dim": 128,
    "index_k_norm_type": "layernorm",
}

_V4_LAYERS = 2 * ["sliding_attention"] + 21 * ["compressed_sparse_attention", "heavily_compressed_attention"]
_DEEPSEEK_V4_FLASH = DeepseekV4Config(layer_types=_V4_LAYERS).to_dict()
_GLM_UNQUANTISED = ["lm_head", "indexer", "kv_b_proj", *(f"{each}_proj" for each in ("q", "k", "v", "b"))]
_GLM_UNQUANTISED += [f"{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b")]
_GLM_UNQUANTISED += [f"layers.{layer}.self_attn.o_proj" for layer in range(45) if layer % 4 != 3]
_GLM_53_FLASH = Glm5NextTextConfig(index_kpool=4, num_nextn_predict_layers=1).to_dict() | {
    "dtype": "bfloat16",
    "quantization_config": FORMATS["fp8-block"] | {"modules_to_not_convert": _GLM_UNQUANTISED},
}
_FLASH_NEXT = Qwen4ExpTextConfig(
    hidden_size=2560,
    num_hidden_layers=48,
    num_attention_heads=24,
    linear_num_value_heads=48,
    output_gate_type="sigmoid",
    moe_intermediate_size=640,
    shared_expert_intermediate_size=640,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    ple_layer_ids=[2],
    split_ngram_parts=128,
    eos_token_id=248044,
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
).to_dict()

REAL_SIZE = {
    "DeepSeek-V4-Flash": _whole(_DEEPSEEK_V4_FLASH, layers=43, context=2**20, weights="fp8-block"),
    "GLM-5.3-Flash": _GLM_53_FLASH,
    "Qwen3.8-Flash-Next": _whole(_FLASH_NEXT, layers=48, context=2**18),
    "DeepSeek-V3.2": _whole(DeepseekV32Config().to_dict(), layers=61, context=163840, weights="fp8-block"),
    "GLM-5.3-FP8": _whole(_GLM53, layers=78, context=1048576, weights="fp8-block"),
    "Kimi-K3": _KIMI_K3.to_dict(),
    "Kimi-K3.1": kimi_k3.KimiK3Config(_KIMI_K3.text, dsa_config=_KIMI_K31_INDEXER).to_dict(),
    "DeepSeek-V2-Lite": _whole(REAL_WIDTH["deepseek_v2"].to_dict(), layers=27, context=163840, vocab_size=102400),
    "DeepSeek-V3": _whole(DeepseekV3Config().to_dict(), layers=61, context=163840, weights="fp8-block"),
    "gemma-4-26B-A4B": _GEMMA4,
    "Gemma-4-26B-A4B-NVFP4": _GEMMA4 | {"quantization_config": FORMATS["nvfp4"] | {"ignore": _GEMMA4_UNQUANTISED}},
    "GLM-4.7-FP8": _whole(WIDTHS["GLM-4.7"], layers=92, context=202752, weights="fp8-channel", first_k_dense_replace=3),
    "GLM-4.7-Flash": _whole(Glm4MoeLiteConfig().to_dict(), layers=47, context=202752),
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS,
    "Qwen3-Next-80B-A3B": _whole(Qwen3NextConfig().to_dict(), layers=48, context=262144),
    "Qwen3.5-35B-A3B": _QWEN35,
    "Qwen3.6-35B-A3B-NVFP4": _QWEN35
    | {
        "quantization_config": {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": _QWEN36_LAYERS,
        }
    },
    "Kimi-K2-Instruct": _whole(WIDTHS["Kimi-K2"], layers=61, context=131072, weights="fp8-block"),
    "Kimi-K2-int4": _KIMI_K2_INT4,
    "Kimi-K2.5": {"model_type": "kimi_k25", "dtype": "bfloat16", "text_config": _KIMI_K2_INT4},
    "Kimi-K2.6-NVFP4": {
        "model_type": "kimi_k25",
        "dtype": "bfloat16",
        "text_config": _KIMI_K2_INT4 | {"quantization_config": None},
        "quantization_config": _EXPERTS_IN_NVFP4,
    },
    "Mixtral-8x7B-v0.1": _whole(MixtralConfig().to_dict(), layers=32, context=32768),
    "Qwen3-30B-A3B": _whole(_QWEN3, layers=48, context=40960),
    "Qwen3-30B-A3B-FP8": _whole(_QWEN3, layers=48, context=40960, weights="fp8-block"),
    "Qwen3-235B-A22B-FP8": _whole(
        _QWEN3,
        layers=94,
        context=40960,
        weights="fp8-block",
        hidden_size=4096,
        num_attention_heads=64,
        moe_intermediate_size=1536,
    ),
}


def save_real_size(name, folder):
    """Write the model's config into the folder, and return that."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(REAL_SIZE[name]))
    return folder
