"""This reads how a checkpoint is quantised. Whatever Snug cannot decode is refused by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.compressed_tensors import read_compressed_tensors
from snugllm.checkpoint.quantisers.fp8 import read_fp8, read_mxfp8, read_w4afp8
from snugllm.checkpoint.quantisers.int4 import read_auto_round, read_awq, read_gptq
from snugllm.checkpoint.quantisers.modelopt import read_modelopt
from snugllm.checkpoint.quantisers.mxfp4 import read_mxfp4
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError
from snugllm.spec.quantisation import Quantisation

_METHODS: dict[str, Callable[[Config], Quantisation]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "intel/auto-round": read_auto_round,
    "modelopt": read_modelopt,
    "modelopt-fp4": read_modelopt,
    "modelopt-fp8": read_modelopt,
    "modelopt-mixed": read_modelopt,
    "mxfp4": read_mxfp4,
    "mxfp8": read_mxfp8,
    "w4afp8": read_w4afp8,
}


def read_quantisation(config: Config) -> Quantisation:
    """Read a config's `quantization_config`."""
    if not config.get("quantization_config", dict[str, Any], {}):
        return Quantisation()
    return _read_section(config.section("quantization_config"))


def read_own_file(source: ModelSource) -> Quantisation:
    """Some writers describe their scheme in a file of their own, and leave the config as it was."""
    if source.file("hf_quant_config.json"):
        return _read_section(source.settings("hf_quant_config.json"))
    if source.file("quantize_config.json"):
        raise BadInputError(
            f"{source.name} has quantize_config.json, so it is quantised by an early AutoGPTQ, "
            "which Snug does not support. Use a checkpoint whose config.json has a quantization_config."
        )
    return Quantisation()


def _read_section(config: Config) -> Quantisation:
    """ModelOpt may name no method, and may keep its fields one level down."""
    is_modelopt = config.only("quantization", "quant_algo", "kv_cache_quant_algo")
    method = config.get("quant_method", str, "modelopt" if is_modelopt else "unnamed").lower()
    read = _METHODS.get(method.replace("_", "-"))
    if read is None:
        raise config.unsupported(f"{method} quantisation")
    if config.only("quantization"):
        config = config.section("quantization")
    return replace(read(config), cache_scheme=_cache_scheme(config))


def _cache_scheme(config: Config) -> Literal["fp8", "other"] | None:
    """compressed-tensors describes the cache in a section, and AutoFP8 and ModelOpt with one word."""
    field = config.spelling("kv_cache_scheme", "kv_cache_quant_algo")
    scheme = config.only(field).get(field)
    if isinstance(scheme, dict):
        if scheme.get("dynamic") is True:
            return None
        is_fp8 = scheme.get("type", "float") == "float" and scheme.get("num_bits", 8) == 8
        return "fp8" if is_fp8 else "other"
    word = str(scheme).lower()
    if word in ("none", "dynamic"):
        return None
    return "fp8" if word in ("fp8", "static") else "other"
