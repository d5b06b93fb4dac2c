"""The config fields that families have in common. Defaults are those of transformers."""

from collections.abc import Callable
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.spec.formats import ITEM_SIZE, DType, WeightFormat
from snugllm.spec.model import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, MoeNames, MoeSpec

_MOST_LAYERS = 1000
_MOST_EXPERTS = 4096


def read_attention(
    config: Config, *, head_dim: int | None = None, scale: float | None = None, qk_norm: bool = False
) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", head_dim or config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 2:
        raise config.error(f"rotary positions need an even head_dim, not {head_dim}")
    sliding = config.get("use_sliding_window", bool, False) and config.get("sliding_window", int, 0)
    if sliding or set(config.get("layer_types", list[str], [])) - {"full_attention"}:
        raise config.unsupported("sliding-window attention")
    bias = config.get("attention_bias", bool, False)
    return AttentionSpec(heads, kv_heads, head_dim, scale or head_dim**-0.5, bias, qk_norm)


def read_moe(config: Config, width_field: str, names: MoeNames, *, renormalise: bool) -> MoeSpec:
    experts = config.count(config.spelling("num_experts", "num_local_experts"), most=_MOST_EXPERTS)
    top_k = config.count("num_experts_per_tok", most=experts)
    return MoeSpec(experts, top_k, config.count(width_field), renormalise, names)


def read_decoder(config: Config, attention: AttentionSpec, mlp: Callable[[int], MlpSpec | MoeSpec]) -> ModelSpec:
    """`mlp` gives the feed-forward block of the layer with that index."""
    if quantisation := config.get("quantization_config", dict[str, Any], {}):
        raise config.unsupported(f"{quantisation.get('quant_method', 'such')} quantisation")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {activation}")
    dtype = _read_dtype(config)
    layers = config.count("num_hidden_layers", most=_MOST_LAYERS)
    return ModelSpec(
        family=config.get("model_type", str),
        dtype=dtype,
        stored_dtype=dtype,
        weight_format=WeightFormat.unquantised(dtype),
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings"),
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        rope_theta=_read_rope_theta(config),
        rotary_dim=attention.head_dim,
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        layers=tuple(LayerSpec(attention, mlp(index)) for index in range(layers)),
    )


def _read_dtype(config: Config) -> DType:
    name = config.get(config.spelling("dtype", "torch_dtype"), str, "bfloat16")
    for dtype in ITEM_SIZE:
        if dtype == name:
            return dtype
    raise config.unsupported(f"weights of type {name}")


def _read_rope_theta(config: Config) -> float:
    for rope in (config.section("rope_scaling"), config.section("rope_parameters"), config):
        if (kind := rope.get(rope.spelling("rope_type", "type"), str, "default")) != "default":
            raise config.unsupported(f"{kind} rotary scaling")
        if rope.positive("partial_rotary_factor", 1.0) != 1:
            raise config.unsupported("partial rotary embeddings")
    theta = config.positive("rope_theta", 10000.0)
    nested = config.spelling("rope_parameters", "rope_theta") == "rope_parameters"
    return config.section("rope_parameters").positive("rope_theta", theta) if nested else theta
