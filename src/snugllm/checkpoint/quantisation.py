"""This reads a config's `quantization_config`. Whatever Snug cannot decode is refused by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec import formats
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.formats import WHOLE, WeightFormat
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

_OWN_FILES = {"hf_quant_config.json": "ModelOpt", "quantize_config.json": "an early AutoGPTQ"}
_NARROWEST_GROUP = 32  # the depth of one fp8 matrix instruction


def read_quantisation(config: Config) -> Quantisation:
    if not config.get("quantization_config", dict[str, Any], {}):
        return Quantisation()
    section = config.section("quantization_config")
    method = section.get("quant_method", str, "unnamed").lower()
    if method not in _METHODS:
        algorithm = section.get("quant_algo", str, "")
        raise config.unsupported(f"{method} quantisation" + (f" ({algorithm})" if algorithm else ""))
    return replace(_METHODS[method](section), scales_cache=_scales_cache(section))


def _scales_cache(config: Config) -> bool:
    """compressed-tensors describes the cache's scheme in a section, and AutoFP8 with one word."""
    scheme = config.only("kv_cache_scheme").get("kv_cache_scheme")
    return not scheme.get("dynamic") if isinstance(scheme, dict) else scheme == "static"


def refuse_undeclared(source: ModelSource) -> None:
    """Some writers describe their scheme in a file of their own, and leave the config as it was."""
    for name, writer in _OWN_FILES.items():
        path = source.file(name)
        if path:
            algorithm = Config.read(path, name).section("quantization").get("quant_algo", str, "")
            method = f"{writer} to {algorithm}" if algorithm else writer
            raise BadInputError(
                f"{source.name} has {name}, so it is quantised by {method}, "
                "which Snug does not support. Use a checkpoint whose config.json has a quantization_config."
            )


def _fp8(config: Config) -> Quantisation:
    code = config.get("fmt", str, "e4m3")
    if code not in ("e4m3", "float8_e4m3fn"):
        raise config.unsupported(f"fp8 quantisation to {code}")
    if config.only("weight_block_size"):
        block = _block(config, "weight_block_size")
        suffixes = ("weight_scale_inv", "weight_scale")
    else:
        block = (WHOLE, WHOLE)
        suffixes = ("weight_scale", "weight_scale_inv")
    return _everywhere(config, [formats.fp8(block, suffix) for suffix in suffixes])


def _awq(config: Config) -> Quantisation:
    _require_four_bits(config, "AWQ")
    version = config.get(config.spelling("version", "format"), str, "gemm").lower()
    if version != "gemm":
        raise config.unsupported(f"AWQ in the {version} layout")
    if not config.get("zero_point", bool, True):
        raise config.unsupported("AWQ without zero points")
    group = _group(config, config.get("group_size", int, 128))
    return _everywhere(config, [formats.awq(group)])


def _gptq(config: Config) -> Quantisation:
    _require_four_bits(config, "GPTQ")
    layout = config.get(config.spelling("checkpoint_format", "format"), str, "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise config.unsupported(f"GPTQ in the {layout} layout")
    group_size = config.get("group_size", int, 128)
    group = _group(config, group_size)
    if config.get("desc_act", bool, False) and group != WHOLE and not config.get("static_groups", bool, False):
        raise config.unsupported("GPTQ with activation reordering (desc_act)")
    exceptions = config.get("dynamic", dict[str, dict[str, Any]], {})
    symmetric = config.get("sym", bool, True) or any(settings.get("sym") for settings in exceptions.values())
    zero_offset = 1 if layout == "gptq" else 0
    quantisation = _everywhere(config, [formats.gptq(group, zero_offset=zero_offset, symmetric=symmetric)])
    left_out = []
    for pattern, settings in exceptions.items():
        if pattern.startswith("-:"):
            left_out.append(f"re:{pattern[2:]}")
            continue
        for name, usual in {"bits": 4, "group_size": group_size, "desc_act": False}.items():
            if settings.get(name, usual) != usual:
                raise config.unsupported(f"GPTQ with {name} {settings[name]} for some modules (dynamic)")
    return replace(quantisation, ignored=_modules(config, left_out)) if left_out else quantisation


def _compressed_tensors(config: Config) -> Quantisation:
    if config.get("transform_config", dict[str, Any], {}):
        raise config.unsupported("rotated weights (transform_config)")
    sparsity = config.section("sparsity_config").get("format", str, "dense")
    if sparsity != "dense":
        raise config.unsupported(f"{sparsity} sparsity")
    schemes = []
    for name in config.get("config_groups", dict[str, Any], {}):
        group = config.section("config_groups").section(name)
        layout = group.get("format", str, config.get("format", str, "unnamed"))
        targets = group.get("targets", list[str], ["Linear"])
        pattern = EVERY_MODULE if "Linear" in targets else _modules(config, targets)
        schemes.append(Scheme(pattern, _compressed_formats(group, layout)))
    schemes.sort(key=lambda scheme: scheme.targets is EVERY_MODULE)  # A name outranks a class.
    return Quantisation(tuple(schemes), _modules(config, config.get("ignore", list[str], [])))


def _compressed_formats(group: Config, layout: str) -> tuple[WeightFormat, ...]:
    weights = group.section("weights")
    inputs = group.section("input_activations")
    bits = weights.get("num_bits", int, 16)
    number = weights.get("type", str, "int")
    strategy = weights.get("strategy", str, "group" if weights.only("group_size") else "tensor")
    symmetric = weights.get("symmetric", bool, True)
    if (bits, number) == (4, "float"):
        name = "MXFP4" if weights.get("group_size", int, 16) == 32 else "NVFP4"
        raise group.unsupported(f"{name} ({layout})")
    if weights.only("actorder").get("actorder", False) not in (False, "weight", "static"):
        raise group.unsupported("activation reordering (actorder)")
    input_bits = inputs.get("num_bits", int, 16)
    input_number = inputs.get("type", str, "float")
    if input_bits not in (16, 8) or input_number != "float":
        raise group.unsupported(f"{input_bits}-bit {input_number} activations")

    if (bits, number) == (8, "float") and symmetric and layout in ("float-quantized", "naive-quantized"):
        blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}
        if strategy == "block":
            return (formats.fp8(_block(weights, "block_structure"), "weight_scale"),)
        if strategy in blocks:
            return (formats.fp8(blocks[strategy], "weight_scale"),)
    if (bits, number, layout) == (4, "int", "pack-quantized") and strategy in ("group", "channel"):
        size = _group(weights, weights.get("group_size", int)) if strategy == "group" else WHOLE
        with_zeros = formats.packed_int4(size, symmetric=False)
        return (formats.packed_int4(size, symmetric=True), with_zeros) if symmetric else (with_zeros,)
    kind = f"{'' if symmetric else 'asymmetric '}{bits}-bit {number}"
    raise group.unsupported(f"{kind} weights with {strategy} scales ({layout})")


def _everywhere(config: Config, stored_as: Iterable[WeightFormat]) -> Quantisation:
    """Give these formats to every module but the config's exceptions.

    An exception is any run of whole parts of a module's name, where * stands for anything.
    """
    names = config.get(config.spelling("modules_to_not_convert", "ignored_layers"), list[str], [])
    parts = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    ignored = re.compile(rf"(.*\.)?({parts})(\.|$)") if names else None
    return Quantisation((Scheme(EVERY_MODULE, tuple(stored_as)),), ignored)


def _modules(config: Config, entries: Iterable[str]) -> re.Pattern[str]:
    """Entries are modules' names, or regular expressions after "re:"."""
    patterns = [entry[3:] if entry.startswith("re:") else re.escape(entry) + "$" for entry in entries]
    with as_bad_input(f"In {config.origin}, a module's pattern is no regular expression", re.error):
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def _require_four_bits(config: Config, method: str) -> None:
    bits = config.get("bits", int, 4)
    if bits != 4:
        raise config.unsupported(f"{bits}-bit {method}")


def _block(config: Config, field: str) -> tuple[int, int]:
    rows, columns = config.get(field, tuple[int, int])
    if not 1 <= rows < WHOLE:
        raise config.error(f"{field} cannot have {rows} rows")
    return rows, _group(config, columns)


def _group(config: Config, size: int) -> int:
    if size == -1:
        return WHOLE
    if size < _NARROWEST_GROUP or size.bit_count() != 1:
        raise config.unsupported(f"scales for groups of {size} (which is no power of two from {_NARROWEST_GROUP} up)")
    return size


_METHODS: dict[str, Callable[[Config], Quantisation]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
}
