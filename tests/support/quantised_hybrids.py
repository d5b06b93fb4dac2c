"""Small Qwen3-Next and Qwen3.5 checkpoints, quantised and named as published ones are.

    python -m tests.support.quantised_hybrids FOLDER RECIPE...

Each recipe gets a folder of its own in that one.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import changed, save_random
from tests.support.writers import PATCHING_WRITERS, WRITERS, Writer, modelopt, quantise

TEXT = "model.language_model."

_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
_ROUTED = r"\.experts\..*proj"
_MIXERS = r"self_attn\..*proj|in_proj_(qkv|z)|out_proj"
_ALL = rf"mlp\..*proj|{_MIXERS}"


class Recipe(NamedTuple):
    family: str
    writer: Callable[[], Writer]
    modules: str  # matches those that are quantised
    lists: Callable[[list[str], list[str]], dict]  # the config's fields, given the quantised modules and the others
    has_vision: bool = True


def _exceptions(field):
    return lambda _, others: {field: others}


def _mixed_writer():
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    return Writer(config, modelopt("NVFP4").write, ((_MIXERS, modelopt("FP8")),))


def _mixed_lists(quantised, _):
    nvfp4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    modules = {re.sub(r"(?<=\.experts)\..*", "", module) for module in quantised}
    layers = {module: {"quant_algo": "FP8"} if re.search(_MIXERS, module) else nvfp4 for module in modules}
    return {"quantized_layers": layers, "ignore": ["mtp*"]}


RECIPES = {
    "fp8": Recipe("qwen3_5_moe", WRITERS["fp8-block"], _ALL, _exceptions("modules_to_not_convert")),
    "fp8-dense": Recipe("qwen3_5", WRITERS["fp8-block"], _ALL, _exceptions("modules_to_not_convert")),
    "fp8-experts-text-only": Recipe(
        "qwen3_5_moe", WRITERS["fp8-block"], _ROUTED, _exceptions("modules_to_not_convert"), has_vision=False
    ),
    "fp8-next": Recipe(
        "qwen3_next", WRITERS["fp8-block"], _ALL, _exceptions("modules_to_not_convert"), has_vision=False
    ),
    "nvfp4-mixed": Recipe("qwen3_5_moe", _mixed_writer, rf"{_ALL}|lm_head", _mixed_lists),
    "nvfp4-next": Recipe("qwen3_next", lambda: modelopt("NVFP4"), "proj", _exceptions("ignore"), has_vision=False),
    "int4": Recipe("qwen3_5_moe", WRITERS["int4-asymmetric"], rf"{_ROUTED}|{_MIXERS}", _exceptions("ignore")),
    "int4-with-routers": Recipe("qwen3_5_moe", WRITERS["int4"], r"proj|gate$", _exceptions("ignore")),
}
PATCHING_RECIPES = {
    "gptq": Recipe(
        "qwen3_5_moe",
        PATCHING_WRITERS["gptq-symmetric"],
        _ROUTED,
        lambda *_: {"dynamic": {f"-:.*{word}.*": {} for word in ("attn", "shared_expert", "mtp", "visual")}},
    ),
    "awq": Recipe(
        "qwen3_5_moe",
        PATCHING_WRITERS["awq"],
        r"layers\.1\.mlp\..*proj",
        lambda *_: {"modules_to_not_convert": ["visual", "linear_attn", "self_attn", "mlp.gate", "model.layers.0."]},
    ),
}


def write(recipe, parent):
    """Return the folder of a new checkpoint, which has its unquantised twin in `decoded`."""
    config = changed(recipe.family, **_SIZES, **({} if recipe.family == "qwen3_5" else _EXPERTS))
    original = save_random(config, parent / "original")
    tensors = load_file(original / "model.safetensors")
    modules = [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]
    quantised = [module for module in modules if re.search(recipe.modules, module)]
    assert config.model_type == "qwen3_5_text" or any(".experts.0." in module for module in quantised)
    pattern = "|".join(rf"^{re.escape(module)}\.weight$" for module in quantised)
    folder = quantise(original, parent / "quantised", recipe.writer(), pattern)

    def published(name):
        return re.sub(r"^model\.", TEXT, name) if recipe.has_vision else name

    others = [module for module in modules if module not in quantised]
    fields = json.loads((folder / "config.json").read_text())
    quantisation = fields.pop("quantization_config")
    quantisation |= recipe.lists([*map(published, quantised)], [*map(published, others)])
    stored = {published(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    stored |= {"mtp.layers.0.mlp.gate_proj.weight_scale": torch.ones(1)}
    if recipe.has_vision:
        fields = {"model_type": fields["model_type"].removesuffix("_text"), "text_config": fields}
        stored |= {"model.visual.merger.linear_fc1.bias": torch.ones(1)}
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": quantisation}))
    save_file(stored, folder / "model.safetensors")
    return folder


if __name__ == "__main__":
    for key in sys.argv[2:]:
        write(PATCHING_RECIPES[key], Path(sys.argv[1], key))
