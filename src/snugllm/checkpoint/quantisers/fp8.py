"""These read the methods that began with DeepSeek's fp8 checkpoints."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import ROUTED_EXPERTS, checked_group, everywhere, read_block
from snugllm.spec import formats
from snugllm.spec.formats import WHOLE, WeightFormat
from snugllm.spec.quantisation import Quantisation, Scheme

USUAL_BLOCK = (128, 128)


def fp8_in_blocks(block: tuple[int, int]) -> tuple[WeightFormat, ...]:
    return formats.fp8(block, "weight_scale_inv"), formats.fp8(block, "weight_scale")


def read_fp8(config: Config) -> Quantisation:
    code = config.get("fmt", str, "e4m3")
    if code not in ("e4m3", "float8_e4m3fn"):
        raise config.unsupported(f"fp8 quantisation to {code}")
    if config.only("weight_block_size"):
        return everywhere(config, fp8_in_blocks(read_block(config, "weight_block_size")))
    return everywhere(config, [formats.fp8((WHOLE, WHOLE), suffix) for suffix in ("weight_scale", "weight_scale_inv")])


def read_mxfp8(config: Config) -> Quantisation:
    return everywhere(config, [formats.mxfp8(suffix) for suffix in ("weight_scale_inv", "weight_scale")])


def read_w4afp8(config: Config) -> Quantisation:
    """Routed experts are int4, and the other matrices are fp8 in blocks."""
    group = checked_group(config, config.get("group_size", int, 128))
    experts = Scheme(ROUTED_EXPERTS, (formats.w4afp8(group),))
    rest = everywhere(config, fp8_in_blocks(USUAL_BLOCK))
    return replace(rest, schemes=(experts, *rest.schemes))


def with_deepseeks_names(config: Config, quantisation: Quantisation) -> Quantisation:
    """Add the formats of DeepSeek-V4, whose scales are called `scale`. Its config says fp8 even of MXFP4 experts."""
    experts = _deepseeks_experts(config)
    blocks = [each.block for each in quantisation.formats if each.kind == "fp8"]
    if not blocks:
        return quantisation
    fp8 = formats.fp8(blocks[0], "scale")
    schemes = [replace(each, formats=(*each.formats, fp8)) for each in quantisation.schemes]
    if experts and len(schemes) == 1:
        schemes.insert(0, Scheme(ROUTED_EXPERTS, experts))
    return replace(quantisation, schemes=tuple(schemes))


def _deepseeks_experts(config: Config) -> tuple[WeightFormat, ...]:
    """Return the formats that routed experts may have in place of fp8."""
    fields = config.section("quantization_config")
    kind = config.get("expert_dtype", str, fields.get("expert_dtype", str, "fp4"))
    if kind not in ("fp4", "fp8"):
        raise config.unsupported(f"the expert_dtype {kind}")
    if kind == "fp8":
        return ()
    if fields.get("moe_quant_algo", str, "").upper() == "NVFP4":
        return formats.MODELOPT_NVFP4, formats.DEEPSEEK_MXFP4
    return (formats.DEEPSEEK_MXFP4,)
