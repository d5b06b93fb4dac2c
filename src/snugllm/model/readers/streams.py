"""These read the config fields that the families with several residual streams share."""

from snugllm.checkpoint.config import Config
from snugllm.model.streams.mixed import MixedSpec
from snugllm.spec.activation import Activation
from snugllm.spec.step import PAGE_SIZE

MOST_STREAMS = 8
_MOST_ITERATIONS = 1000


def read_mixed(config: Config, eps: float, *, final_norm: str, final_mixer: str | None) -> MixedSpec:
    return MixedSpec(
        streams=config.count("hc_mult", 4, most=MOST_STREAMS),
        eps=eps,
        mixing_eps=config.positive("hc_eps", 1e-6),
        iterations=config.count("hc_sinkhorn_iters", 20, most=_MOST_ITERATIONS),
        final_norm=final_norm,
        final_mixer=final_mixer,
    )


def read_clamped_silu(config: Config) -> Activation:
    name = config.get("hidden_act", str, "silu")
    if name not in ("silu", "swish"):
        raise config.unsupported(f"the activation {name} in this family")
    return Activation("clamped_silu", limit=config.positive("swiglu_limit", 10.0))


def read_ratio(config: Config, field: str, default: int, *, most: int = PAGE_SIZE) -> int:
    """Return the tokens in a group that has one key. Groups must not straddle pages."""
    ratio = config.count(field, default)
    if ratio.bit_count() != 1 or ratio > most:
        raise config.unsupported(f"groups of {ratio} tokens in {field} (which is no power of two up to {most})")
    return ratio
