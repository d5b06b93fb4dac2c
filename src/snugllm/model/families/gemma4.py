"""Gemma 4 has norms on both sides of each block, and any experts beside its MLP. Vision and audio stay on disk.

Most layers see a sliding window. The *global* ones see the whole context, and have wider heads.
"""

from dataclasses import replace
from typing import Any

from snugllm.checkpoint.config import FULL, SLIDING, Config
from snugllm.model.blocks.attention import AttentionSpec, QkNorm
from snugllm.model.blocks.beside_mlp import BesideMlp
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import read_attention, read_layer_types, require_layer_types
from snugllm.model.readers.mlp import read_mlp, read_moe
from snugllm.model.readers.model import (
    layer_indices,
    read_decoder,
    read_eps,
    with_text_names,
    with_vision,
)
from snugllm.model.spec import Layer, ModelSpec, Sublayer
from snugllm.model.streams.sandwich import SandwichSpec

NAMES = MoeNames(
    router=("router.proj.weight",),
    expert_scales=("router.per_expert_scale",),
    gate_up=("experts.gate_up_proj",),
    down=("experts.down_proj",),
    expert="experts.{}",
)

_TOWERS = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
_GLOBAL_EVERY = 6
_DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1_000_000.0, "partial_rotary_factor": 0.25},
}


def read_text(config: Config) -> ModelSpec:
    _refuse_what_is_lacking(config)
    attentions = [_read_attention(config, index, kind) for index, kind in enumerate(_layer_types(config))]
    feed_forward = _read_feed_forward(config)

    def layer(index: int, attention: AttentionSpec) -> Layer:
        return Layer(
            name=f"model.layers.{index}",
            sublayers=(
                Sublayer(norm="input_layernorm", block=attention, post_norm="post_attention_layernorm"),
                *feed_forward,
            ),
        )

    stream = SandwichSpec(
        eps=read_eps(config),
        embedding_scale=config.count("hidden_size") ** 0.5,
        router_gain="router.scale",
        joint_norm="post_feedforward_layernorm",
        layer_scalar="layer_scalar",
    )
    layers = [layer(index, attention) for index, attention in enumerate(attentions)]
    model = replace(
        read_decoder(config, layers, stream, attentions[-1].rope),
        tied_embeddings=config.get("tie_word_embeddings", bool, True),
        logit_cap=config.positive("final_logit_softcapping", 1.0) if config.only("final_logit_softcapping") else None,
    )
    return with_text_names(model, _TOWERS)


def _read_feed_forward(config: Config) -> tuple[Sublayer, ...]:
    config = config.overridden({"hidden_act": config.get("hidden_activation", str, "gelu_pytorch_tanh")})
    mlp = read_mlp(config, "mlp")
    if not config.get("enable_moe_block", bool, False):
        return (Sublayer(norm="pre_feedforward_layernorm", block=mlp, post_norm="post_feedforward_layernorm"),)
    config = config.overridden({"num_experts_per_tok": config.count("top_k_experts", most=config.count("num_experts"))})
    experts = read_moe(config, NAMES, width_field="moe_intermediate_size", renormalise=True)
    return (
        Sublayer(norm="pre_feedforward_layernorm", block=mlp, post_norm="post_feedforward_layernorm_1"),
        Sublayer(
            norm="pre_feedforward_layernorm_2", block=BesideMlp(experts), post_norm="post_feedforward_layernorm_2"
        ),
    )


def _read_attention(config: Config, index: int, kind: str) -> AttentionSpec:
    ropes = config.get("rope_parameters", dict[str, Any], _DEFAULT_ROPES)
    if not isinstance(ropes.get(kind), dict):
        raise config.error(f"rope_parameters has no section for {kind}")
    attention = read_attention(
        config.overridden({**_head_sizes(config, index, kind), "rope_parameters": ropes[kind]}),
        "self_attn",
        head_dim=256,
        qk_norm=QkNorm("head", read_eps(config), norms_values=True),
        reads_windows=True,
    )
    if attention.rope.width != attention.head_dim:
        raise config.unsupported("partial_rotary_factor without proportional rotary positions in this family")
    if kind == SLIDING:
        return replace(attention, scale=1.0, window=config.count("sliding_window", 512))
    return replace(attention, scale=1.0, keys_are_values=config.get("attention_k_eq_v", bool, False))


def _head_sizes(config: Config, index: int, kind: str) -> dict[str, Any]:
    """Return a layer's own fields. Published configs have fields for global layers, and transformers saves a table."""
    if config.only("per_layer_config"):
        table = config.get("per_layer_config", dict[str, dict[str, Any]])
        own = next((fields for key, fields in table.items() if key.lstrip("0") == str(index).lstrip("0")), {})
        others = own.keys() - {"head_dim", "num_key_value_heads"}
        if others:
            raise config.unsupported(f"{min(others)} in per_layer_config")
        return own
    if kind == SLIDING:
        return {}
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.get("attention_k_eq_v", bool, False) and config.only("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return sizes


def _layer_types(config: Config) -> list[str]:
    """The last layer is global, whatever the config says."""
    indices = layer_indices(config)
    usual = [SLIDING if (index + 1) % _GLOBAL_EVERY else FULL for index in indices]
    kinds = read_layer_types(config, usual)
    require_layer_types(config, kinds, known=(SLIDING, FULL))
    return [*kinds[:-1], FULL][: len(indices)]


def _refuse_what_is_lacking(config: Config) -> None:
    if config.get("hidden_size_per_layer_input", int, 0 if config.is_null("hidden_size_per_layer_input") else 256):
        raise config.unsupported("per-layer inputs (hidden_size_per_layer_input)")
    if config.get("num_kv_shared_layers", int, 0):
        raise config.unsupported("layers that share keys and values (num_kv_shared_layers)")
    # With "vision", only an image's tokens see later ones.
    if config.get("use_bidirectional_attention", str, "vision") != "vision":
        raise config.unsupported("bidirectional attention (use_bidirectional_attention)")


READERS = {"gemma4": with_vision(read_text), "gemma4_text": read_text}
