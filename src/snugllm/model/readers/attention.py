"""These read the config fields of attention. Defaults are those of transformers."""

from collections.abc import Iterable

from snugllm.checkpoint.config import FULL, SLIDING, Config
from snugllm.model.blocks.attention import AttentionSpec, QkNorm
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.rotary import NoRope, RopeSpec, Yarn
from snugllm.model.readers.model import layer_indices
from snugllm.model.readers.rope import read_rope


def read_attention(
    config: Config,
    module: str,
    *,
    head_dim: int | None = None,
    qk_norm: QkNorm | None = None,
    theta: float = 10000.0,
    rotary_share: float = 1.0,
    reads_windows: bool = False,
    other_layer_types: tuple[str, ...] = (),
) -> AttentionSpec:
    """Read grouped-query attention, with a family's defaults. Unless the family `reads_windows`, they are refused."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", head_dim or config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")

    kinds = set(config.get("layer_types", list[str], []))
    require_layer_types(config, kinds, known=(FULL, SLIDING, *other_layer_types))
    if not reads_windows and (SLIDING in kinds or read_switched_window(config)):
        raise config.unsupported("sliding-window attention in this family")

    bias = config.get("attention_bias", bool, False)
    return AttentionSpec(
        module,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(config, head_dim, theta=theta, share=rotary_share),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=qk_norm,
    )


def read_window(config: Config, default: int | None = None) -> int | None:
    """Return the size of the sliding window. The default is for a field that is missing, and null means none."""
    if config.only("sliding_window"):
        return config.count("sliding_window")
    return None if config.is_null("sliding_window") else default


def read_switched_window(config: Config) -> int | None:
    """Return the size of the window in Qwen's configs, which have one even where they do not use it."""
    if not config.get("use_sliding_window", bool, False):
        return None
    return read_window(config, default=4096)


def read_layer_types(config: Config, default: list[str]) -> list[str]:
    """Return each layer's type. A config that was cut to fewer layers has entries to spare."""
    layers = len(layer_indices(config))
    kinds = config.get("layer_types", list[str], default)
    if len(kinds) < layers:
        raise config.error(f"layer_types has {len(kinds)} entries, and there are {layers} layers")
    return kinds


def require_layer_types(config: Config, kinds: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a type of layer that the family does not have."""
    unknown = set(kinds).difference(known)
    if unknown:
        raise config.unsupported(f"layers of the type {min(unknown)}")


def read_layer_windows(config: Config, window: int | None) -> list[int | None]:
    """Return each layer's window, as `layer_types` says. Without that, the first `max_window_layers` have none."""
    indices = layer_indices(config)
    kinds = config.get("layer_types", list[str], [])
    if not kinds:
        first_sliding = config.get("max_window_layers", int, 28)
        return [window if index >= first_sliding else None for index in indices]
    if SLIDING not in kinds:
        return [None for _ in indices]
    kinds = read_layer_types(config, kinds)
    if window is None:
        raise config.error(f"layer_types has {SLIDING}, and use_sliding_window or sliding_window is not set")
    return [window if kinds[index] == SLIDING else None for index in indices]


def read_latent(config: Config, module: str, *, norm_eps: float, rotates: bool = True) -> LatentSpec:
    """Read DeepSeek's multi-head latent attention."""
    nope_dim = config.count("qk_nope_head_dim")
    rope = _read_latent_rope(config, rotates=rotates)
    score_gain = rope.scaling.score_gain if isinstance(rope.scaling, Yarn) else 1
    return LatentSpec(
        module,
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.only("q_lora_rank") else None,
        rank=config.count("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.count("v_head_dim"),
        scale=(nope_dim + rope.width) ** -0.5 * score_gain,
        rope=rope,
        interleaved=rotates and config.get("rope_interleave", bool, True),
        bias=config.get("attention_bias", bool, False),
        norm_eps=norm_eps,
    )


def _read_latent_rope(config: Config, *, rotates: bool) -> RopeSpec | NoRope:
    if not rotates and config.get("qk_rope_head_dim", int, 0) == 0:
        return NoRope(0)
    rope = read_rope(config, config.count("qk_rope_head_dim"))
    if 2 * rope.angles != config.count("qk_rope_head_dim"):
        raise config.unsupported("partial rotary embeddings in latent attention")
    if rope.scaling and not rotates:
        raise config.unsupported("rotary scaling in attention without rotary positions")
    return rope if rotates else NoRope(rope.width)
