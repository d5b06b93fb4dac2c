"""The sizes and formats of published models, with as few layers as hold each kind of block."""

import json

import torch

from tests.support import kimi_k3
from tests.support.checkpoints import REAL_WIDTH, changed, save_random
from tests.support.writers import WRITERS, quantise


def _compressed(layout, ignore=(), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": list(ignore)}


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
FORMATS = {
    "bf16": None,
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-channel": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "int4": _compressed("pack-quantized", **_INT4, group_size=32),
    "int4-experts": _compressed("pack-quantized", [r"re:(?!.*\.experts\.)"], **_INT4, group_size=32),
    "awq": {"quant_method": "awq", "group_size": 128},  # GPTQ is the same in memory, as fp8 per tensor is per channel.
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
}

_DEEPSEEK = REAL_WIDTH["deepseek_v3"].to_dict() | {"max_position_embeddings": 131072, "dtype": "bfloat16"}
WIDTHS = {
    "GLM-4.7": REAL_WIDTH["glm4_moe"].to_dict() | {"vocab_size": 151552, "n_routed_experts": 160, "dtype": "bfloat16"},
    "DeepSeek-V3": _DEEPSEEK | {"vocab_size": 129280, "n_routed_experts": 256},
    "Kimi-K2": _DEEPSEEK
    | {"model_type": "kimi_k2", "vocab_size": 163840, "n_routed_experts": 384, "num_attention_heads": 64}
    | {"n_group": 1, "topk_group": 1},
}


def save_config(folder, model, weights, **changes):
    config = WIDTHS[model] | {"quantization_config": FORMATS[weights]} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_published_layout(folder):
    """Save a small Kimi-K3 with experts in MXFP4, and with enough layers for its residual to start afresh."""
    sizes = {"attn_res_block_size": 12, "routed_expert_hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 5}
    config = changed("kimi_k3", **sizes, **kimi_k3.linear_attention(14, heads=5, head_dim=12))
    original = save_random(config, folder / "original", dtype=torch.bfloat16)
    packed = quantise(original, folder / "packed", WRITERS["mxfp4"](), kimi_k3.EXPERT_MATRICES, twin=False)
    kimi_k3.KimiK3Config(config.text, dtype="bfloat16", quantization_config=kimi_k3.MXFP4).save_pretrained(packed)
    return packed
