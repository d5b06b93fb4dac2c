"""This reads the config of compressed-tensors. What it says of activations leaves the weights' meaning as it is."""

from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import checked_group, names_or_patterns, read_block, with_head
from snugllm.spec import formats
from snugllm.spec.formats import WHOLE, WeightFormat
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

_MIXED = "mixed-precision"  # A group that names no layout of its own then has the usual one for its weights.


def read_compressed_tensors(config: Config) -> Quantisation:
    """A target that is a name outranks a regular expression, and that outranks the class of all matrices."""
    if config.get("transform_config", dict[str, Any], {}):
        raise config.unsupported("rotated weights (transform_config)")
    sparsity = config.section("sparsity_config").get("format", str, "dense")
    if sparsity != "dense":
        raise config.unsupported(f"{sparsity} sparsity")
    by_name = []
    by_pattern = []
    by_class = []
    for name in config.get("config_groups", dict[str, Any], {}):
        group = config.section("config_groups").section(name)
        if not group.only("weights"):
            continue
        layout = group.get("format", str, config.get("format", str, "unnamed"))
        stored_as = _formats(group.section("weights"), layout)
        targets = group.get("targets", list[str], ["Linear"])
        patterns = [target for target in targets if target.startswith("re:")]
        names = frozenset(targets) - {"Linear", *patterns}
        if names:
            by_name.append(Scheme(names, stored_as))
        if patterns:
            by_pattern.append(Scheme(names_or_patterns(config, patterns), stored_as))
        if "Linear" in targets:
            by_class.append(Scheme(EVERY_MODULE, stored_as))

    ignored = config.get("ignore", list[str], [])
    schemes = (*by_name, *by_pattern, *by_class)
    states_exceptions = ignored or not by_class
    return Quantisation(with_head(schemes) if states_exceptions else schemes, names_or_patterns(config, ignored))


def _formats(weights: Config, layout: str) -> tuple[WeightFormat, ...]:
    bits = weights.get("num_bits", int, 16)
    number = weights.get("type", str, "int")
    strategy = weights.get("strategy", str, "group" if weights.only("group_size") else "tensor")
    symmetric = weights.get("symmetric", bool, True)
    if weights.only("actorder").get("actorder", False) not in (False, "weight", "static"):
        raise weights.unsupported("activation reordering (actorder)")

    if number == "float" and symmetric:
        stored_as = _float_format(weights, bits, strategy, layout)
        if stored_as:
            return (stored_as,)
    if (bits, number) == (4, "int") and layout in ("pack-quantized", _MIXED) and strategy in ("group", "channel"):
        size = checked_group(weights, weights.get("group_size", int)) if strategy == "group" else WHOLE
        with_zeros = formats.packed_int4(size, symmetric=False)
        return (formats.packed_int4(size, symmetric=True), with_zeros) if symmetric else (with_zeros,)
    kind = f"{'' if symmetric else 'asymmetric '}{bits}-bit {number}"
    group = "".join(f" of {size}" for size in weights.only("group_size").values())
    raise weights.unsupported(f"{kind} weights with {strategy} scales{group} ({layout})")


def _float_format(weights: Config, bits: int, strategy: str, layout: str) -> WeightFormat | None:
    if bits == 8 and layout in ("float-quantized", "naive-quantized", _MIXED):
        blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}
        if strategy == "block":
            return formats.fp8(read_block(weights, "block_structure"), "weight_scale")
        if strategy in blocks:
            return formats.fp8(blocks[strategy], "weight_scale")
    shape = (bits, weights.get("group_size", int, -1))
    if shape == (8, 32) and layout in ("mxfp8-quantized", _MIXED):
        return formats.mxfp8("weight_scale")
    if shape == (4, 32) and layout in ("mxfp4-pack-quantized", _MIXED):
        return formats.PACKED_MXFP4
    if shape == (4, 16) and layout in ("nvfp4-pack-quantized", _MIXED):
        return formats.PACKED_NVFP4
    return None
