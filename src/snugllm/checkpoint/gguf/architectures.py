"""Each of llama.cpp's architectures is mapped here to one of Snug's families, or to one of several.

To add one, write a function that gives its config's fields and says how its tensors differ from the usual, and list it
in `_ARCHITECTURES`. llama.cpp's `conversion/` folder shows what its converter did.
"""

from collections.abc import Callable

from gguf import Keys

from snugllm.checkpoint.gguf import deepseek4, delta_net, fields, gemma, glm5_next, kimi, qwen4, sparse
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import Conversion
from snugllm.spec.errors import BadInputError

_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}
_GRANITE = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.gate_proj",
    "ffn_up_exps": "block_sparse_moe.experts.{}.up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.{}.down_proj",
}
_GPT_OSS = {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
}


def _llama(metadata: Metadata) -> tuple[Fields, Conversion]:
    """Llama, Mistral and Mixtral all go by this name."""
    if metadata.get(Keys.LLM.EXPERT_COUNT, int, 0):
        config = {"model_type": "mixtral", **fields.attention(metadata), **fields.experts(metadata)}
        return config, Conversion(_MIXTRAL, pairs_rows=True)
    return {"model_type": "llama", **fields.attention(metadata)}, Conversion(pairs_rows=True)


def _qwen2(metadata: Metadata) -> tuple[Fields, Conversion]:
    return {"model_type": "qwen2", **fields.attention(metadata)}, Conversion()


def _qwen3(metadata: Metadata) -> tuple[Fields, Conversion]:
    return {"model_type": "qwen3", **fields.attention(metadata)}, Conversion()


def _qwen3_moe(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "qwen3_moe",
        **fields.attention(metadata),
        **fields.experts(metadata),
        "norm_topk_prob": True,  # The file does not say, and every published model has it.
    }
    return config, Conversion()


def _granite_moe(metadata: Metadata) -> tuple[Fields, Conversion]:
    attention = fields.attention(metadata)
    config = {
        "model_type": "granitemoe",
        **attention,
        **fields.experts(metadata),
        "attention_multiplier": metadata.get(Keys.Attention.SCALE, float, attention["head_dim"] ** -0.5),
        **metadata.fields(
            embedding_multiplier=Keys.LLM.EMBEDDING_SCALE,
            residual_multiplier=Keys.LLM.RESIDUAL_SCALE,
            logits_scaling=Keys.LLM.LOGIT_SCALE,
        ),
    }
    return config, Conversion(_GRANITE, pairs_rows=True)


def _glm4_moe(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "glm4_moe",
        **fields.attention(metadata),
        **fields.grouped_experts(metadata),
        "scoring_func": fields.scoring(metadata, default="sigmoid"),
        "use_qk_norm": metadata.has_tensor("attn_q_norm.weight"),
    }
    return config, Conversion({"post_attention_norm": "post_attention_layernorm"})


def _deepseek2(metadata: Metadata) -> tuple[Fields, Conversion]:
    """DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash all go by this name. Only their tokenisers tell the last three."""
    config = {**fields.latent_attention(metadata), **fields.grouped_experts(metadata)}
    if (
        fields.scoring(metadata, default="sigmoid" if metadata.has_tensor("exp_probs_b.bias") else "softmax")
        == "sigmoid"
    ):
        families = {"glm4": "glm4_moe_lite", "kimi-k2": "kimi_k2"}
        family = families.get(metadata.get(Keys.Tokenizer.PRE, str, ""), "deepseek_v3")
        return {"model_type": family, **config}, Conversion()
    if config["norm_topk_prob"]:
        raise metadata.unsupported("renormalised softmax scores in DeepSeek-V2")
    return {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", **config}, Conversion()


def _minimax_m2(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "minimax_m2",
        **fields.attention(metadata),
        **fields.experts(metadata),
        "scoring_func": fields.scoring(metadata, default="sigmoid"),
    }
    return config, Conversion({**_MIXTRAL, "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"})


def _gpt_oss(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "gpt_oss",
        **fields.attention(metadata),
        **fields.experts(metadata),
        "intermediate_size": metadata.get(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, int),
        "sliding_window": metadata.get(Keys.Attention.SLIDING_WINDOW, int),
        "layer_types": fields.sliding_layers(metadata, period=2),
    }
    scaling = fields.rope_scaling(metadata)
    if scaling:  # Older files do not say, and the published models do not truncate.
        config["rope_scaling"] = {"truncate": False, **scaling}
    return config, Conversion(_GPT_OSS)


_ARCHITECTURES: dict[str, Callable[[Metadata], tuple[Fields, Conversion]]] = {
    "deepseek2": _deepseek2,
    "deepseek32": sparse.deepseek_v32,
    "deepseek4": deepseek4.deepseek_v4,
    "gemma4": gemma.gemma4,
    "glm-dsa": sparse.glm_moe_dsa,
    "glm4moe": _glm4_moe,
    "glm5-next": glm5_next.glm5_next,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite_moe,
    "kimi-k3": kimi.kimi_k3,
    "kimi-k31": kimi.kimi_k31,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": delta_net.qwen3_5,
    "qwen35moe": delta_net.qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": delta_net.qwen3_next,
    "qwen4exp": qwen4.qwen4_exp,
}


def read_architecture(metadata: Metadata) -> tuple[Fields, Conversion]:
    """Return the fields of the model's config, and what the converter did to its tensors."""
    name = metadata.get(Keys.General.ARCHITECTURE, str)
    if name not in _ARCHITECTURES:
        raise BadInputError(
            f"Snug does not support the architecture {name:.80} of {metadata.origin}. "
            f"In GGUF, use a model of one of these: {', '.join(_ARCHITECTURES)}."
        )
    fields.refuse_variants(metadata)
    config, conversion = _ARCHITECTURES[name](metadata)
    return fields.decoder(metadata) | config, conversion
