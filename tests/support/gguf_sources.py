"""Checkpoints of the families with several streams, in the published layouts that llama.cpp's converter expects."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.drafters import drawn
from tests.support.gguf_streams import RATIOS

_DEEPSEEKS_NAMES = {
    "model.embed_tokens.": "embed.",
    "model.hc_head.hc_": "hc_head_",
    "model.": "",
    "attn.norm.": "attn.kv_norm.",
}


def _read(folder):
    return json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")


def _write(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def add_mtp(folder):
    """Give a small checkpoint its layer for multi-token prediction, which has the shapes of one of its own."""
    config, weights = _read(folder)
    text = config.get("text_config", config)
    hidden = text["hidden_size"]

    def like(start, own_start, lacking="^$"):
        names = [name for name in weights if name.startswith(start) and not re.search(lacking, name)]
        return {own_start + name.removeprefix(start): weights[name].shape for name in names}

    def each(pattern, names, shape):
        return {pattern.format(name): shape for name in names}

    if config["model_type"] == "deepseek_v4":
        shapes = like("model.layers.1.", "mtp.0.", "compressor|indexer") | like("model.hc_head.hc_", "mtp.0.hc_head_")
        shapes |= each("mtp.0.{}.weight", ["enorm", "hnorm", "norm"], (hidden,))
        shapes |= each("mtp.0.{}_proj.weight", "eh", (hidden, hidden))
    elif config["model_type"] == "glm5_next":
        layer = f"model.language_model.layers.{text['num_hidden_layers']}."
        shapes = like("model.language_model.layers.1.", layer, "hc_")
        shapes |= each(layer + "{}.weight", ["enorm", "hnorm", "shared_head.norm"], (hidden,))
        shapes[f"{layer}eh_proj.weight"] = (hidden, 2 * hidden)
        text |= {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
    else:
        shapes = like("model.layers.2.", "mtp.layers.0.") | like("model.hyper_", "mtp.hyper_")
        shapes |= each("mtp.fc_{}.weight", ["embedding", "hidden"], (hidden, hidden))
        shapes["mtp.pre_fc_norm_embedding.weight"] = (hidden,)
        shapes["mtp.pre_fc_norm_hidden.weight"] = (text["hc_count"] * hidden,)
        text["mtp_num_hidden_layers"] = 1
    _write(folder, config, weights | {name: drawn(name, shape).numpy() for name, shape in shapes.items()})
    return {"method": "mtp"}


def as_published(folder, target):
    """Copy what transformers saved. DeepSeek's experts are rounded to MXFP4, the only way the converter takes them."""
    config, weights = _read(folder)
    if config["model_type"] == "deepseek_v4":
        _respell_deepseek(config)
        weights = dict(part for name, tensor in weights.items() for part in _deepseeks_tensors(name, tensor))
    elif config["model_type"] == "glm5_next":
        _respell_glm(config["text_config"])
    return _write(target, config, weights)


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
    for saved, own in _DEEPSEEKS_NAMES.items():
        name = name.replace(saved, own)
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
