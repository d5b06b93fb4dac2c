"""The config fields that families have in common. Defaults are those of transformers."""

from collections.abc import Callable

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisation import read_quantisation
from snugllm.model.readers.rope import read_rope
from snugllm.spec.formats import DTYPES, DType
from snugllm.spec.model import AttentionSpec, LatentSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, Yarn

_MOST_LAYERS = 1000
_MOST_EXPERTS = 4096


def read_attention(
    config: Config,
    *,
    head_dim: int | None = None,
    qk_norm: bool = False,
    theta: float = 10000.0,
    rotary_share: float = 1.0,
) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", head_dim or config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    sliding = config.get("use_sliding_window", bool, False) and config.get("sliding_window", int, 0)
    if sliding or set(config.get("layer_types", list[str], [])) - {"full_attention"}:
        raise config.unsupported("sliding-window attention")
    bias = config.get("attention_bias", bool, False)
    rope = read_rope(config, head_dim, theta=theta, share=rotary_share)
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope, bias, bias, qk_norm)


def read_moe(config: Config, width_field: str, *, renormalise: bool) -> MoeSpec:
    experts = config.count(config.spelling("n_routed_experts", "num_experts", "num_local_experts"), most=_MOST_EXPERTS)
    router = RouterSpec(config.count("num_experts_per_tok", most=experts), renormalise)
    return MoeSpec(experts, config.count(width_field), router)


def read_decoder(
    config: Config, attention: AttentionSpec | LatentSpec, mlp: Callable[[int], MlpSpec | MoeSpec], *, eps: float = 1e-6
) -> ModelSpec:
    """`mlp` gives the feed-forward block of the layer with that index."""
    quantisation = read_quantisation(config)
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {activation}")
    dtype = _read_dtype(config)
    layers = config.count("num_hidden_layers", most=_MOST_LAYERS)
    positions = config.count("max_position_embeddings")
    if isinstance(yarn := attention.rope.scaling, Yarn):  # People add it to a config and leave the length as it was.
        positions = max(positions, int(yarn.factor * yarn.original_positions))
    # Multi-token prediction's layers follow the model's own.
    drafts = min(config.get(config.spelling("num_nextn_predict_layers", "num_mtp_layers"), int, 0), _MOST_LAYERS)
    return ModelSpec(
        family=config.get("model_type", str),
        dtype=dtype,
        cache_dtype=dtype,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=positions,
        norm_eps=config.positive("rms_norm_eps", eps),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        layers=tuple(LayerSpec(attention, mlp(index)) for index in range(layers)),
        quantisation=quantisation,
        skipped=tuple(f"model.layers.{index}." for index in range(layers, layers + drafts)),
    )


def _read_dtype(config: Config) -> DType:
    name = config.get(config.spelling("dtype", "torch_dtype"), str, "bfloat16")
    for dtype in DTYPES:
        if dtype == name:
            return dtype
    raise config.unsupported(f"weights of type {name}")
