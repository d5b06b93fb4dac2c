"""Gemma 4's layers with and without a window have heads of their own sizes, and its norms have names of their own."""

from gguf import Keys

from snugllm.checkpoint.config import FULL, SLIDING
from snugllm.checkpoint.gguf import fields
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import Conversion

_STILL = 1e29  # A divisor above this marks a frequency that does not turn.

_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_exps": "experts.{}.gate_proj",
    "ffn_up_exps": "experts.{}.up_proj",
    "ffn_down_exps": "experts.{}.down_proj",
}


def gemma4(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "gemma4_text",
        **_attention(metadata),
        "rope_theta": None,
        "rope_scaling": None,
        "rope_parameters": _rope_parameters(metadata),
        "hidden_size_per_layer_input": metadata.get(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, int, 0),
        "num_kv_shared_layers": metadata.get(Keys.Attention.SHARED_KV_LAYERS, int, 0),
        **metadata.fields(final_logit_softcapping=Keys.LLM.FINAL_LOGIT_SOFTCAPPING),
    }
    if metadata.has_tensor("ffn_gate_inp.weight"):
        config |= {"enable_moe_block": True, **fields.experts(metadata)}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config, Conversion(_NAMES, undo=_part_attention)


def _attention(metadata: Metadata) -> Fields:
    kinds = fields.sliding_layers(metadata, period=6)
    kv_heads = _kv_heads(metadata, kinds)
    # A layer without a window may take its keys for values too.
    keys_alone = [
        metadata.has_tensor(f"blk.{index}.attn_k.weight") and not metadata.has_tensor(f"blk.{index}.attn_v.weight")
        for index in range(len(kinds))
    ]
    return {
        "layer_types": kinds,
        "sliding_window": metadata.get(Keys.Attention.SLIDING_WINDOW, int),
        "head_dim": metadata.get(Keys.Attention.KEY_LENGTH_SWA, int),
        "global_head_dim": metadata.get(Keys.Attention.KEY_LENGTH, int),
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads.get(FULL)),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": any(keys_alone),
        "attention_bias": metadata.has_tensor("attn_q.bias", "attn_qkv.bias"),
    }


def _kv_heads(metadata: Metadata, kinds: list[str]) -> dict[str, int]:
    """Return the KV heads of each kind of layer. The file has one number, or one for each layer."""
    pairs = set(zip(kinds, fields.by_layer(metadata, Keys.Attention.HEAD_COUNT_KV, int), strict=False))
    if len(pairs) != len(set(kinds)):
        raise metadata.unsupported("layers of one kind that differ in their KV heads")
    return dict(pairs)


def _rope_parameters(metadata: Metadata) -> Fields:
    """Only the highest frequencies turn in the layers without a window. The file gives the others a huge divisor."""
    divisors = fields.divisors(metadata)
    turning = divisors.count(1)
    if not turning or min(divisors[turning:], default=_STILL) < _STILL:
        raise metadata.unsupported(f"rotary positions that are not proportional ({fields.DIVISORS})")
    head_dim = metadata.get(Keys.Attention.KEY_LENGTH_SWA, int)
    if metadata.get(Keys.Rope.DIMENSION_COUNT_SWA, int, head_dim) != head_dim:
        raise metadata.unsupported("partial rotary embeddings in this architecture")
    return {
        SLIDING: {"rope_type": "default", "rope_theta": metadata.get(Keys.Rope.FREQ_BASE_SWA, float, 10000.0)},
        FULL: {
            "rope_type": "proportional",
            "rope_theta": metadata.get(Keys.Rope.FREQ_BASE, float, 10000.0),
            "partial_rotary_factor": turning / len(divisors),
        },
    }


def _part_attention(layer: LayerTensors) -> None:
    """Those with a window are parted as any architecture's are."""
    config = layer.config
    if config.get("layer_types", list[str])[layer.index : layer.index + 1] == [FULL]:
        head_dim = config.count("global_head_dim")
        layer.part_qkv(
            queries=config.count("num_attention_heads") * head_dim,
            keys=config.count("num_global_key_value_heads") * head_dim,
        )
