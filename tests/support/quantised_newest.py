"""Small checkpoints of the families with several residual streams, quantised and named as published ones are."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import changed, save_random
from tests.support.drafters import add_mtp
from tests.support.writers import WRITERS, Writer, modelopt, quantise, respelt, transformers_fp8

_COMMON = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
_LATENT = _COMMON | {"n_routed_experts": 3, "q_lora_rank": 128, "index_n_heads": 32, "index_head_dim": 32}
SIZES = {
    "deepseek_v4": _LATENT | {"num_attention_heads": 4, "head_dim": 128, "o_groups": 2, "o_lora_rank": 128},
    "glm5_next": _LATENT
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 256}
    | {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64},
    "qwen4_exp": _COMMON
    | {"num_experts": 3, "shared_expert_intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"ple_embed_dim": 6 * 160},
}

_ROUTED = r"\.experts\.\d"
_TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
_DEEPSEEKS = r"\.(w[123]|wq_[ab]|attn\.wkv|wo_[ab]|[eh]_proj)$"
_GLMS = r"mlp\..*proj|q_[ab]_proj|kv_a_proj|[1-9]\.self_attn\.o_proj"
_QWENS = r"mlp\..*proj|self_attn\.._proj|in_proj_(qkv|z)|out_proj"
_DEEPSEEK_NAMES = (
    (r"^model\.embed_tokens", "embed"),
    (r"^model\.hc_head\.hc_", "hc_head_"),
    (r"^model\.", ""),
    (r"attn\.norm\.", "attn.kv_norm."),
)


class Recipe(NamedTuple):
    family: str
    writer: Callable[[], Writer]
    modules: str  # matches those that are quantised
    formats: set[str]  # as the plan names them
    exceptions: str | None = None  # the field that lists the other modules
    table: Callable[[], Writer] | None = None
    fields: tuple[tuple[str, str], ...] = ()  # of the config


def _deepseek_writer(experts):
    def in_fp8(stored):
        scale = stored.pop("weight_scale_inv")
        stored["scale"] = scale.float() if experts == "fp8" else scale.to(torch.float8_e8m0fnu)

    def in_mxfp4(stored):
        stored["weight"] = stored.pop("weight_packed").view(torch.int8)
        stored["scale"] = stored.pop("weight_scale").view(torch.float8_e8m0fnu)

    fp8 = respelt(transformers_fp8(weight_block_size=(128, 128), scale_fmt="ue8m0"), in_fp8)
    mxfp4 = respelt(WRITERS["mxfp4"](), in_mxfp4)
    config = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    if experts == "nvfp4":
        return Writer(config | {"moe_quant_algo": "NVFP4"}, fp8.write, ((_ROUTED, modelopt("NVFP4")),))
    return Writer(config, fp8.write, ((_ROUTED, mxfp4),) if experts == "mxfp4" else ())


def _mixed_writer():
    modules = [_TABLE, "mtp.layers.0.mlp.experts", *(f"model.layers.{index}.mlp.experts" for index in range(3))]
    layers = {_beside_vision(module): {"quant_algo": "NVFP4"} for module in modules}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return Writer(config, modelopt("NVFP4").write)


_BLOCKS = "fp8 in 128x128 blocks"
_NVFP4 = partial(modelopt, "NVFP4")
_ONE_SCALE = partial(modelopt, "FP8")
_LISTED = "modules_to_not_convert"
RECIPES = {
    "v4": Recipe("deepseek_v4", partial(_deepseek_writer, "mxfp4"), _DEEPSEEKS, {_BLOCKS, "MXFP4"}),
    "v4-fp8": Recipe(
        "deepseek_v4", partial(_deepseek_writer, "fp8"), _DEEPSEEKS, {_BLOCKS}, fields=(("expert_dtype", "fp8"),)
    ),
    "v4-nvfp4": Recipe("deepseek_v4", partial(_deepseek_writer, "nvfp4"), _DEEPSEEKS, {_BLOCKS, "NVFP4"}),
    "glm": Recipe("glm5_next", WRITERS["fp8-block"], _GLMS, {_BLOCKS}, _LISTED),
    "qwen-fp8": Recipe("qwen4_exp", WRITERS["fp8-block"], _QWENS, {_BLOCKS, "fp8 per tensor"}, _LISTED, _ONE_SCALE),
    "qwen-fp8-plain-table": Recipe("qwen4_exp", WRITERS["fp8-block"], _QWENS, {_BLOCKS}, _LISTED),
    "qwen-nvfp4": Recipe("qwen4_exp", _mixed_writer, _ROUTED, {"NVFP4"}, table=_NVFP4),
    "qwen-nvfp4-fp8-table": Recipe(
        *("qwen4_exp", _NVFP4, _ROUTED, {"NVFP4", "fp8 per tensor"}, "ignore", _ONE_SCALE),
        fields=(("ple_embedding_dtype", "float8_e4m3fn"),),
    ),
}


def save_original(family, folder):
    """Save a model in whole blocks, with its MTP layer."""
    add_mtp(save_random(changed(family, **SIZES[family]), folder))
    return folder


def write(recipe, parent):
    """Return the folder of a new checkpoint, which has its unquantised twin in `decoded`."""
    original = save_original(recipe.family, parent / "original")
    tensors = load_file(original / "model.safetensors")
    modules = [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]
    quantised = [module for module in modules if re.search(recipe.modules, module)]
    pattern = "|".join(rf"^{re.escape(module)}\.weight$" for module in quantised)
    folder = quantise(original, parent / "quantised", recipe.writer(), pattern)
    stored = load_file(folder / "model.safetensors")
    if recipe.table:
        stored |= _quantise_table(recipe.table(), folder / "decoded" / "model.safetensors")
        quantised += [module for module in modules if module.startswith(_TABLE)]

    config = json.loads((folder / "config.json").read_bytes()) | dict(recipe.fields)
    quantisation = config.pop("quantization_config")
    others = [module for module in modules if module not in quantised]
    if recipe.family == "deepseek_v4":
        stored = dict(map(partial(_as_deepseeks, config), stored.items()))
    elif recipe.family == "glm5_next":  # Its list has the names of the text model alone.
        others = [module.replace(".language_model.", ".") for module in others]
    else:
        stored = {_beside_vision(name): tensor for name, tensor in stored.items()}
        others = [*map(_beside_vision, others)]
        config = {"model_type": "qwen4_exp", "text_config": config}
    if recipe.exceptions:
        quantisation[recipe.exceptions] = others
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    save_file(stored, folder / "model.safetensors")
    return folder


def _beside_vision(name):
    return re.sub(r"^model\.", "model.language_model.", name)


def _as_deepseeks(config, item):
    name, tensor = item
    for pattern, published in _DEEPSEEK_NAMES:
        name = re.sub(pattern, published, name)
    return name, tensor.int() if name.endswith("tid2eid") and "expert_dtype" in config else tensor


def _quantise_table(writer, twin_file):
    """Return the tensors of the table, which is quantised whole and then cut. The twin gets what they decode to."""
    twin = load_file(twin_file)
    shards = [f"{_TABLE}.shard_{index}." for index in range(sum(name.startswith(_TABLE) for name in twin))]
    parts, decoded = writer.write(torch.cat([twin[f"{shard}weight"] for shard in shards]))
    del parts["input_scale"]

    def in_shards(suffix, tensor):
        return {shard + suffix: rows.clone() for shard, rows in zip(shards, tensor.chunk(len(shards)), strict=True)}

    save_file(twin | in_shards("weight", decoded.float()), twin_file)
    stored = {}
    for suffix, tensor in parts.items():
        stored |= {f"{_TABLE}.{suffix}": tensor} if tensor.numel() == 1 else in_shards(suffix, tensor)
    return stored
