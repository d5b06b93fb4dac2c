"""These turn the metadata that architectures share into the fields of a Hugging Face config.

A key that is left out means what it means to llama.cpp, which is not always the default of the family's config.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from gguf import ExpertGatingFuncType, Keys

from snugllm.checkpoint.config import FULL, SLIDING
from snugllm.checkpoint.gguf.metadata import Metadata

Fields: TypeAlias = dict[str, Any]
Number = TypeVar("Number", int, float)

DIVISORS = "rope_freqs.weight"
"""This tensor is part of the config, so its numbers are read with the metadata, under its own name."""

_MOST_LAYERS = 1000

# Any value but these would make the model a different one. None stands for a key that must be absent.
_SUPPOSED: dict[str, tuple[Any, str]] = {
    Keys.Attention.CAUSAL: (True, "attention in both directions"),
    Keys.Attention.TEMPERATURE_SCALE: (0, "a temperature in attention"),
    Keys.Rope.SCALING_ATTN_FACTOR: (1, "a factor on rotary embeddings"),
    Keys.Rope.SCALING_YARN_EXT_FACTOR: (1, "YaRN with an extrapolation factor"),
    "{arch}.rope.scale_linear": (1, "linear rotary scaling"),
    "{arch}.attention.rope_pattern": (None, "layers without rotary embeddings"),
    "prism.hadamard.version": (None, "rotated weights"),
}


def refuse_variants(metadata: Metadata) -> None:
    for key, (supposed, feature) in _SUPPOSED.items():
        require_value(metadata, key, supposed, feature)


def require_value(metadata: Metadata, key: str, supposed: object, feature: str) -> None:
    """Refuse a key that is there with another value, which would ask for this feature."""
    if key in metadata and metadata.fields(value=key)["value"] != supposed:
        raise metadata.unsupported(f"{feature} ({metadata.spelling(key)})")


def refuse_other_keys(metadata: Metadata, section: str, understood: Iterable[str], feature: str) -> None:
    """Refuse any key of a section but these, since it would ask for this feature."""
    known = {metadata.spelling(key) for key in understood}
    for key in metadata.keys_under(section):
        if key not in known:
            raise metadata.unsupported(f"{feature} ({key:.80})")


def layer_indices(metadata: Metadata) -> range:
    """Return the model's own layers. The count of blocks includes those of multi-token prediction, which follow."""
    layers = metadata.get(Keys.LLM.BLOCK_COUNT, int) - metadata.get(Keys.LLM.NEXTN_PREDICT_LAYERS, int, 0)
    if not 1 <= layers <= _MOST_LAYERS:
        raise metadata.error(f"there are {layers:,} layers, and there must be between 1 and {_MOST_LAYERS:,}")
    return range(layers)


def by_layer(metadata: Metadata, key: str, kind: type[Number]) -> list[Number]:
    """Return a key's number for each layer. It has a value for each layer, or one for all."""
    layers = len(layer_indices(metadata))
    value = metadata.fields(value=key).get("value")
    values = [value] * layers if isinstance(value, int | float) else metadata.get(key, list[bool | int | float])
    if len(values) < layers:
        raise metadata.error(f"{metadata.spelling(key)} has {len(values):,} values for {layers:,} layers")
    if kind is int and any(isinstance(each, float) for each in values):
        raise metadata.error(f"{metadata.spelling(key)} must have whole numbers")
    return [kind(each) for each in values[:layers]]


def layer_marks(metadata: Metadata, key: str) -> list[bool]:
    """Tell for each layer whether a key is true or not 0."""
    return [bool(mark) for mark in by_layer(metadata, key, int)]


def decoder(metadata: Metadata) -> Fields:
    """Return the fields that every architecture has."""
    return {
        "num_hidden_layers": len(layer_indices(metadata)),
        "num_nextn_predict_layers": metadata.get(Keys.LLM.NEXTN_PREDICT_LAYERS, int, 0),
        "hidden_size": metadata.get(Keys.LLM.EMBEDDING_LENGTH, int),
        "num_attention_heads": _heads(metadata),
        "max_position_embeddings": metadata.get(Keys.LLM.CONTEXT_LENGTH, int),
        "rms_norm_eps": metadata.get(Keys.Attention.LAYERNORM_RMS_EPS, float),
        "rope_theta": metadata.get(Keys.Rope.FREQ_BASE, float, 10000.0),
        "rope_scaling": rope_scaling(metadata),
        "tie_word_embeddings": not metadata.has_tensor("output.weight"),
        "mlp_bias": metadata.has_tensor("ffn_down.bias", "ffn_down_shexp.bias"),
        **metadata.fields(intermediate_size=Keys.LLM.FEED_FORWARD_LENGTH),
    }


def attention(metadata: Metadata) -> Fields:
    """Return the fields of grouped-query attention."""
    heads = _heads(metadata)
    head_dim = metadata.get(Keys.Attention.KEY_LENGTH, int, metadata.get(Keys.LLM.EMBEDDING_LENGTH, int) // heads)
    if head_dim < 1:
        raise metadata.error(f"a head cannot be {head_dim} wide")
    return {
        "num_key_value_heads": metadata.get(Keys.Attention.HEAD_COUNT_KV, int, heads),
        "head_dim": head_dim,
        "partial_rotary_factor": metadata.get(Keys.Rope.DIMENSION_COUNT, int, head_dim) / head_dim,
        "attention_bias": metadata.has_tensor("attn_q.bias", "attn_qkv.bias"),
        **_window(metadata),
    }


def latent_attention(metadata: Metadata) -> Fields:
    """Return the fields of latent attention. Files that keep `attn_kv_b` whole give the heads' sizes in other keys."""
    rope_dim = metadata.get(Keys.Rope.DIMENSION_COUNT, int)
    key_dim = metadata.get(Keys.Attention.KEY_LENGTH_MLA, int, 0) or metadata.get(Keys.Attention.KEY_LENGTH, int)
    value_dim = metadata.get(Keys.Attention.VALUE_LENGTH_MLA, int, 0) or metadata.get(Keys.Attention.VALUE_LENGTH, int)
    return {
        "q_lora_rank": metadata.get(Keys.Attention.Q_LORA_RANK, int, 0) or None,
        "kv_lora_rank": metadata.get(Keys.Attention.KV_LORA_RANK, int),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
        "attention_bias": metadata.has_tensor("attn_kv_a_mqa.bias"),
    }


def experts(metadata: Metadata) -> Fields:
    """Return the fields of routed experts that a softmax chooses among."""
    return {
        "num_experts": metadata.get(Keys.LLM.EXPERT_COUNT, int),
        "num_experts_per_tok": metadata.get(Keys.LLM.EXPERT_USED_COUNT, int),
        **metadata.fields(moe_intermediate_size=Keys.LLM.EXPERT_FEED_FORWARD_LENGTH),
    }


def grouped_experts(metadata: Metadata) -> Fields:
    """Return the fields of DeepSeek's experts, which have groups, a scale, and shared ones beside them."""
    has_router = [metadata.has_tensor(f"blk.{index}.ffn_gate_inp.weight") for index in layer_indices(metadata)]
    groups = metadata.get(Keys.LLM.EXPERT_GROUP_COUNT, int, 0) or 1
    return {
        **experts(metadata),
        "n_shared_experts": metadata.get(Keys.LLM.EXPERT_SHARED_COUNT, int, 0),
        "n_group": groups,
        "topk_group": metadata.get(Keys.LLM.EXPERT_GROUP_USED_COUNT, int, 0) or groups,
        "routed_scaling_factor": metadata.get(Keys.LLM.EXPERT_WEIGHTS_SCALE, float, 0.0) or 1.0,
        "norm_topk_prob": metadata.get(Keys.LLM.EXPERT_WEIGHTS_NORM, bool, False),
        "mlp_layer_types": ["sparse" if is_sparse else "dense" for is_sparse in has_router],
    }


def sliding_layers(metadata: Metadata, period: int) -> list[str]:
    """Return each layer's type. The file marks those with a window, or else the last of each `period` has none."""
    key = Keys.Attention.SLIDING_WINDOW_PATTERN
    if isinstance(metadata.fields(pattern=key).get("pattern"), int):
        period = metadata.get(key, int)
    elif key in metadata:
        return [SLIDING if is_sliding else FULL for is_sliding in metadata.get(key, list[bool])]
    return [FULL if period and (index + 1) % period == 0 else SLIDING for index in layer_indices(metadata)]


def scoring(metadata: Metadata, default: str) -> str:
    """Return the function that scores experts."""
    number = metadata.get(Keys.LLM.EXPERT_GATING_FUNC, int, 0)
    names = {0: default, ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
    if number not in names:
        raise metadata.unsupported(f"the gating function {number}")
    return names[number]


def divisors(metadata: Metadata) -> list[float]:
    """Return the divisor of each rotary frequency, if the file has a tensor of those."""
    return metadata.get(DIVISORS, list[float], [])


def _heads(metadata: Metadata) -> int:
    heads = metadata.get(Keys.Attention.HEAD_COUNT, int)
    if heads < 1:
        raise metadata.error(f"there cannot be {heads} attention heads")
    return heads


def _window(metadata: Metadata) -> Fields:
    """A window is in the layers that a pattern marks, or else in all."""
    window = metadata.get(Keys.Attention.SLIDING_WINDOW, int, 0)
    if not 0 < window < metadata.get(Keys.LLM.CONTEXT_LENGTH, int):
        return {}
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": sliding_layers(metadata, period=0)}


def rope_scaling(metadata: Metadata) -> Fields | None:
    """Return the config's section on rotary scaling."""
    kind = metadata.get(Keys.Rope.SCALING_TYPE, str, "linear")
    factor = metadata.get(Keys.Rope.SCALING_FACTOR, float, 0.0) or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "divisors", "divisors": divisors(metadata)} if DIVISORS in metadata else None
    if DIVISORS in metadata:
        raise metadata.unsupported(f"two kinds of rotary scaling at once ({DIVISORS})")
    # The file has a tenth of mscale_all_dim, and no mscale. Published models give both the same value.
    mscale = round(10 * metadata.get(Keys.Rope.SCALING_YARN_LOG_MUL, float, 0.0), 6)
    # The converter writes yarn_attn_factor from either of two fields, which differ in meaning, so it is not read.
    stated = metadata.fields(
        original_max_position_embeddings=Keys.Rope.SCALING_ORIG_CTX_LEN,
        beta_fast=Keys.Rope.SCALING_YARN_BETA_FAST,
        beta_slow=Keys.Rope.SCALING_YARN_BETA_SLOW,
        truncate="{arch}.rope.scaling.yarn_truncate",
    )
    return {"rope_type": kind, "factor": factor, "mscale": mscale, "mscale_all_dim": mscale, **stated}
