"""This reads NVIDIA ModelOpt's config, which has the same fields in config.json and in hf_quant_config.json."""

from collections import defaultdict
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import checked_group, loose_names, with_head
from snugllm.checkpoint.quantisers.fp8 import USUAL_BLOCK, fp8_in_blocks, read_w4afp8
from snugllm.spec import formats
from snugllm.spec.formats import WHOLE, WeightFormat
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

# Algorithms that differ only in their activations store the same weights.
_FIXED_GROUPS = {
    "NVFP4": formats.MODELOPT_NVFP4,
    "W4A16_NVFP4": formats.MODELOPT_NVFP4,
    "MXFP4": formats.mxfp4("weight"),
    "W4A16_MXFP4": formats.mxfp4("weight"),
    "W4A8_MXFP4_FP8": formats.mxfp4("weight"),
    "MXFP8": formats.mxfp8("weight_scale"),
}
_UNBLOCKED_FP8 = {"FP8": (WHOLE, WHOLE), "FP8_PER_CHANNEL_PER_TOKEN": (1, WHOLE)}
_BLOCKED_FP8 = ("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES")


def read_modelopt(config: Config) -> Quantisation:
    algorithm = config.get("quant_algo", str, "").upper()
    excluded = config.get(config.spelling("ignore", "exclude_modules"), list[str], [])
    if not algorithm:
        return Quantisation()
    if algorithm == "MIXED_PRECISION":
        return _read_mixed(config, excluded)
    schemes = (Scheme(EVERY_MODULE, _formats(config)),)
    return Quantisation(with_head(schemes) if excluded else schemes, loose_names(excluded))


def _read_mixed(config: Config, excluded: list[str]) -> Quantisation:
    """TensorRT-LLM's recipe for W4AFP8 also calls itself mixed. ModelOpt's own W4A8_AWQ is another layout."""
    if not config.only("quantized_layers", "config_groups"):
        return read_w4afp8(config)
    layers = config.get("quantized_layers", dict[str, dict[str, Any]])
    if {str(settings.get("quant_algo")) for settings in layers.values()} == {"W4A8_AWQ", "FP8_BLOCK_SCALES"}:
        return read_w4afp8(config)

    alike = defaultdict(list)  # A list may name every expert, so each distinct setting is read only once.
    for module, settings in layers.items():
        alike[str(settings)].append(module)
    schemes = []
    for modules in alike.values():
        stored_as = _formats(Config(layers[modules[0]], config.origin), where=f" for {modules[0]}")
        schemes.append(Scheme(frozenset(modules), stored_as))
    return Quantisation(tuple(schemes), loose_names(excluded))


def _formats(config: Config, where: str = "") -> tuple[WeightFormat, ...]:
    algorithm = config.get("quant_algo", str).upper()
    if algorithm in _UNBLOCKED_FP8:
        return (formats.fp8(_UNBLOCKED_FP8[algorithm], "weight_scale"),)
    if algorithm in _BLOCKED_FP8:
        side = checked_group(config, config.get("group_size", int, USUAL_BLOCK[0]))
        return fp8_in_blocks((side, side))
    if algorithm not in _FIXED_GROUPS:
        raise config.unsupported(f"ModelOpt's {algorithm}{where}")
    stored_as = _FIXED_GROUPS[algorithm]
    group = config.get("group_size", int, stored_as.grain)
    if group != stored_as.grain:
        raise config.unsupported(f"{algorithm} in groups of {group}{where}")
    return (stored_as,)
