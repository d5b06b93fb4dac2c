"""Configs of the families with several residual streams. A few dozen tokens exceed the small ones' every window."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV4Config,
    Glm5NextConfig,
    Qwen4ExpTextConfig,
)

_COMMON = {"vocab_size": 211, "hidden_size": 50, "max_position_embeddings": 4096, "num_hidden_layers": 3}
_EXPERTS = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21, "swiglu_limit": 0.9}
# With few heads, many keys would score exactly 0, and each implementation may break such ties in its own way.
_INDEXER = {"index_n_heads": 30, "index_head_dim": 20}
_NO_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "projection_intermediate_size": 8}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}


def deepseek_v4(**changes):
    fields = {
        "num_attention_heads": 6,
        "head_dim": 24,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 22,
        "o_groups": 3,
        "o_lora_rank": 14,
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "index_topk": 5,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 4,
        "rope_parameters": dict(_YARN),
    }
    return DeepseekV4Config(**_COMMON | _EXPERTS | _INDEXER | fields | changes)


def glm5_next(**changes):
    fields = {
        "intermediate_size": 77,
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "q_lora_rank": 22,
        "kv_lora_rank": 26,
        "qk_nope_head_dim": 14,
        "v_head_dim": 18,
        "linear_num_heads": 5,
        "linear_head_dim": 12,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "index_topk": 20,
        "index_kpool": 4,
        "hc_sinkhorn_iters": 4,
        "pad_token_id": None,
    }
    text = _COMMON | _EXPERTS | _INDEXER | fields | changes
    return Glm5NextConfig(text_config=text, vision_config=_NO_VISION | {"out_hidden_size": text["hidden_size"]})


def qwen4_exp(**changes):
    fields = {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 14,
        "output_gate_type": "sigmoid",
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 21,
        "shared_expert_intermediate_size": 21,
        "indexer_n_heads": 30,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 20,
        "indexer_budget": 20,
        "indexer_compress_ratio": 4,
        "hc_count": 3,
        "hc_lowrank": 18,
        "ple_layer_ids": [2],
        "ple_embed_dim": 42,
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 100,
        "make_ngram_vocab_size_divisible_by": 10,
        "split_ngram_parts": 5,
        "eos_token_id": 7,
    }
    return Qwen4ExpTextConfig(**_COMMON | fields | changes)


def qwen4(model_type):
    """Return the same layers as another of Qwen's types, which has a vision tower unless it is named for its text."""
    text = qwen4_exp().to_dict()
    del text["model_type"]
    text["rope_parameters"] |= {"mrope_section": [1, 1, 1]}
    if model_type.endswith("_text"):
        return AutoConfig.for_model(model_type, **text)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 50}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=tower)


MAKERS = {"deepseek_v4": deepseek_v4, "glm5_next": glm5_next, "qwen4_exp": qwen4_exp}
SMALL = {family: make() for family, make in MAKERS.items()}


def model_class(model_type):
    """transformers has GLM-5.3-Flash only with its vision tower."""
    has_vision = model_type in ("glm5_next", "qwen4_exp", "qwen4_moe")
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def fill_hash_tables(model):
    """transformers leaves them as zeros."""
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), model.config.n_routed_experts).topk(table.shape[1]).indices)
