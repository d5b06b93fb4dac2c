"""These read the configs of AWQ, GPTQ and AutoRound."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import checked_group, everywhere, names_or_patterns, with_head
from snugllm.spec import formats
from snugllm.spec.formats import PLAIN, WHOLE, WeightFormat
from snugllm.spec.quantisation import Quantisation, Scheme

# AutoRound's packings in GPTQ's layout, and what each leaves to be added to its zero points.
_ZERO_OFFSETS = {"auto_round:auto_gptq": 1, "auto_round:gptq": 1, "auto_round:gptqmodel": 0, "auto_round": 0}
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_PLAIN_NAME = re.compile(r"[\w.]+")


def read_awq(config: Config) -> Quantisation:
    _require_four_bits(config, "AWQ")
    version = config.get(config.spelling("version", "format"), str, "gemm").lower()
    if version != "gemm":
        raise config.unsupported(f"AWQ in the {version} layout")
    if not config.get("zero_point", bool, True):
        raise config.unsupported("AWQ without zero points")
    group = checked_group(config, config.get("group_size", int, 128))
    return everywhere(config, [formats.awq(group)])


def read_gptq(config: Config) -> Quantisation:
    _require_four_bits(config, "GPTQ")
    layout = config.get(config.spelling("checkpoint_format", "format"), str, "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise config.unsupported(f"GPTQ in the {layout} layout")
    group_size = config.get("group_size", int, 128)
    group = checked_group(config, group_size)
    if config.get("desc_act", bool, False) and group != WHOLE and not config.get("static_groups", bool, False):
        raise config.unsupported("GPTQ with activation reordering (desc_act)")
    exceptions = config.get("dynamic", dict[str, dict[str, Any]], {})
    symmetric = config.get("sym", bool, True) or any(settings.get("sym") for settings in exceptions.values())
    zero_offset = 1 if layout == "gptq" else 0
    quantisation = everywhere(config, [formats.gptq(group, zero_offset=zero_offset, symmetric=symmetric)])
    if config.get("lm_head", bool, False):
        quantisation = replace(quantisation, schemes=with_head(quantisation.schemes))
    left_out = []
    for pattern, settings in exceptions.items():
        if pattern.startswith("-:"):
            left_out.append(f"re:{pattern[2:]}")
            continue
        for name, usual in {"bits": 4, "group_size": group_size, "desc_act": False}.items():
            if settings.get(name, usual) != usual:
                raise config.unsupported(f"GPTQ with {name} {settings[name]} for some modules (dynamic)")
    return replace(quantisation, ignored=names_or_patterns(config, left_out)) if left_out else quantisation


def read_auto_round(config: Config) -> Quantisation:
    """`extra_config` changes the settings of some modules, which it gives by name or by a regular expression."""
    if config.get("rotation_config", dict[str, Any], {}):
        raise config.unsupported("rotated weights (rotation_config)")
    usual = everywhere(config, [_auto_round_format(config)])
    names = defaultdict(set)
    by_pattern = []
    for key, settings in config.get("extra_config", dict[str, dict[str, Any]], {}).items():
        stated = {name: value for name, value in settings.items() if value is not None}
        stored_as = _auto_round_format(config.overridden(stated), where=f" for {key} (extra_config)")
        if _PLAIN_NAME.fullmatch(key):
            names[stored_as].add(key)
        else:
            by_pattern.append(Scheme(names_or_patterns(config, [f"re:.*(?:{key})"]), (stored_as,)))
    by_name = [Scheme(frozenset(modules), (stored_as,)) for stored_as, modules in names.items()]
    return replace(usual, schemes=(*by_name, *by_pattern, *usual.schemes))


def _auto_round_format(config: Config, where: str = "") -> WeightFormat:
    bits = config.get("bits", int, 4)
    if bits >= 16:
        return PLAIN
    number = config.get("data_type", str, "int")
    if bits != 4 or not number.startswith("int"):
        raise config.unsupported(f"{bits}-bit {number} AutoRound{where}")
    group = checked_group(config, config.get("group_size", int, 128))
    # Early versions wrote the packing as `backend`, which now chooses a kernel.
    backend = config.get("backend", str, "auto")
    packing = config.get("packing_format", str, "auto_round:auto_gptq" if backend == "auto" else backend)
    if packing in _AWQ_PACKINGS:
        return formats.awq(group)
    if packing not in _ZERO_OFFSETS:
        raise config.unsupported(f"AutoRound in the packing {packing}")
    return formats.gptq(group, zero_offset=_ZERO_OFFSETS[packing], symmetric=config.get("sym", bool, True))


def _require_four_bits(config: Config, method: str) -> None:
    bits = config.get("bits", int, 4)
    if bits != 4:
        raise config.unsupported(f"{bits}-bit {method}")
