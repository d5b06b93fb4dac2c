"""These read the config fields of the blocks that follow the delta rule."""

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.delta_net import DeltaNetSpec
from snugllm.model.blocks.delta_rule import MOST_TAPS, WIDEST_HEAD
from snugllm.model.blocks.kimi_delta import KimiDeltaSpec
from snugllm.model.readers.model import read_eps


def read_delta_net(config: Config, *, by_key_head: bool = False, gates: tuple[str, ...] = ("silu",)) -> DeltaNetSpec:
    """Read Qwen's Gated DeltaNet, in a family whose results may have these `gates`."""
    for field, known in (("hidden_act", ("silu",)), ("output_gate_type", gates)):
        activation = config.get(field, str, "silu")
        if activation not in (*known, "swish"):
            raise config.unsupported(f"{activation} as the {field} of linear attention")
    key_heads = config.count("linear_num_key_heads", 16)
    value_heads = config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise config.error(f"{value_heads} value heads cannot share {key_heads} key heads evenly")
    interleaved = config.count("interleaved_key_heads", 1)
    if key_heads % interleaved:
        raise config.error(f"interleaved_key_heads must divide the {key_heads} key heads")
    return DeltaNetSpec(
        "linear_attn",
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=config.count("linear_key_head_dim", 128, most=WIDEST_HEAD),
        value_dim=config.count("linear_value_head_dim", 128, most=WIDEST_HEAD),
        taps=config.count("linear_conv_kernel_dim", 4, most=MOST_TAPS),
        eps=read_eps(config),
        by_key_head=by_key_head,
        interleaved_key_heads=interleaved,
        sigmoid_gates=config.get("output_gate_type", str, "silu") == "sigmoid",
    )


def read_kimi_delta(fields: Config, eps: float) -> KimiDeltaSpec:
    """Read Kimi Delta Attention from a config's `linear_attn_config`."""
    least_log_decay = fields.get("gate_lower_bound", float) if fields.only("gate_lower_bound") else None
    if least_log_decay is not None and not -100 <= least_log_decay < 0:
        raise fields.error(f"gate_lower_bound must be below 0 and at least -100, not {least_log_decay}")
    return KimiDeltaSpec(
        "self_attn",
        heads=fields.count("num_heads"),
        head_dim=fields.count("head_dim", most=WIDEST_HEAD),
        taps=fields.count("short_conv_kernel_size", 4, most=MOST_TAPS),
        eps=eps,
        least_log_decay=least_log_decay,
    )
