"""Checkpoints of the families with several streams, in the published layouts that llama.cpp's converter expects."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.gguf_streams import RATIOS
from tests.support.quantised_newest import _DEEPSEEK_NAMES


def as_published(folder, target):
    """Copy what transformers saved. DeepSeek's experts are rounded to MXFP4, the only way the converter takes them."""
    config = json.loads((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    if config["model_type"] == "deepseek_v4":
        _respell_deepseek(config)
        weights = dict(part for name, tensor in weights.items() for part in _deepseeks_tensors(name, tensor))
    elif config["model_type"] == "glm5_next":
        _respell_glm(config["text_config"])
    target.mkdir()
    (target / "config.json").write_text(json.dumps(config))
    save_file(weights, target / "model.safetensors")
    return target


def _respell_deepseek(config):
    del config["compress_rates"]
    scaling = config.pop("rope_parameters")["compress"]
    config["rope_scaling"] = {
        "type": "yarn",
        **{name: scaling[name] for name in ("factor", "original_max_position_embeddings")},
    }
    config["compress_ratios"] = [RATIOS[kind] for kind in config.pop("layer_types")] + [0]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")


def _deepseeks_tensors(name, tensor):
    for pattern, published in _DEEPSEEK_NAMES:
        name = re.sub(pattern, published, name)
    if ".ffn.experts." not in name:
        return [(name, tensor)]
    blocks = gguf.quantize(tensor, gguf.GGMLQuantizationType.MXFP4).reshape(len(tensor), -1, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1).reshape(tensor.shape)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return [(name, packed.view(np.int8)), (name.replace(".weight", ".scale"), blocks[..., 0].copy())]


def _respell_glm(text):
    text["mla_use_nope"] = True
    text["first_k_dense_replace"] = text["mlp_layer_types"].count("dense")
    text["linear_attn_config"] = {
        "num_heads": text.pop("linear_num_heads"),
        "head_dim": text.pop("linear_head_dim"),
        "short_conv_kernel_size": text.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": text.pop("linear_lower_bound"),
    }
