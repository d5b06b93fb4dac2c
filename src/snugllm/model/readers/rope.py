"""These read the config's rotary fields, in the spelling of transformers 4 or 5."""

import math

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.rotary import Divisors, Llama3Scaling, Proportional, RopeSpec, Yarn


def read_rope(config: Config, head_dim: int, *, theta: float = 10000.0, share: float = 1.0) -> RopeSpec:
    """`theta` and `share`, which is the part of a head that turns, are the family's defaults."""
    share = _setting(config, "partial_rotary_factor", share)
    width = int(round(head_dim * share, 6))  # A share may itself be a width over the head's, and then a little short.
    fields = config.section(config.spelling("rope_scaling", "rope_parameters"))
    kind = fields.get(fields.spelling("rope_type", "type"), str, "default")
    spread = head_dim if kind == "proportional" else width  # The pairs lie across this much of a head.
    if spread % 2 or not 2 <= width <= head_dim:
        raise config.error(f"rotary positions need an even width within a head of {head_dim}, not {width}")
    theta = _setting(config, "rope_theta", theta)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}")
    if kind == "proportional":
        return RopeSpec(spread, theta, Proportional(angles=width // 2, factor=fields.positive("factor", 1.0)))
    return RopeSpec(width, theta, _read_scaling(config, fields, kind, width))


def _setting(config: Config, name: str, default: float) -> float:
    """Return a field that may stand in either section or at the top. An override wins, wherever it stands."""
    for fields in config.by_precedence():
        for place in (fields.section("rope_scaling"), fields.section("rope_parameters"), fields):
            if place.only(name):
                return place.positive(name, default)
    return default


def _read_scaling(config: Config, fields: Config, kind: str, width: int) -> Yarn | Llama3Scaling | Divisors | None:
    if kind == "default":
        return None
    if kind == "divisors":
        return _read_divisors(fields, width)
    if kind not in ("yarn", "llama3"):
        raise config.unsupported(f"{kind} rotary scaling")
    longest = config.count("max_position_embeddings")
    original = fields.count("original_max_position_embeddings", longest)
    factor = fields.positive("factor", longest / original)
    if kind == "llama3":
        return _read_llama3(fields, factor, original)
    return _read_yarn(fields, factor, original)


def _read_divisors(fields: Config, width: int) -> Divisors:
    """Read the scaling that a GGUF file gives as a tensor."""
    divisors = fields.get("divisors", tuple[float, ...])
    if len(divisors) != width // 2 or not all(0 < divisor < math.inf for divisor in divisors):
        raise fields.error(f"rotary scaling needs {width // 2} divisors, all above 0")
    return Divisors(divisors)


def _read_llama3(fields: Config, factor: float, original: int) -> Llama3Scaling:
    fast = fields.positive("high_freq_factor", 4.0)
    slow = fields.positive("low_freq_factor", 1.0)
    if fast <= slow:
        raise fields.error(f"high_freq_factor must be above low_freq_factor, {slow}")
    return Llama3Scaling(factor, original, fast=fast, slow=slow)


def _read_yarn(fields: Config, factor: float, original: int) -> Yarn:
    def weight(name: str) -> float:
        """A weight of 0 is one that is not given."""
        return fields.positive(name, 1.0) if fields.get(name, float, 0.0) else 0.0

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rotary = weight("mscale")
    everywhere = weight("mscale_all_dim")
    magnitude = gain(rotary) / gain(everywhere) if rotary and everywhere else gain(1)
    return Yarn(
        factor,
        original,
        fast=fields.positive("beta_fast", 32.0),
        slow=fields.positive("beta_slow", 1.0),
        truncate=fields.get("truncate", bool, True),
        magnitude=fields.positive("attention_factor", magnitude),
        score_gain=gain(everywhere) ** 2,
    )
