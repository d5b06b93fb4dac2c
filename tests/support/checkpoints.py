"""Random checkpoints, which transformers makes and saves for every family that it has."""

import json
from pathlib import Path

import torch
from transformers import (
    DeepseekV2Config,
    DeepseekV3Config,
    DeepseekV32Config,
    Gemma4TextConfig,
    Glm4MoeConfig,
    Glm4MoeLiteConfig,
    GlmMoeDsaConfig,
    GptOssConfig,
    GraniteMoeConfig,
    LlamaConfig,
    MiniMaxM2Config,
    MixtralConfig,
    Qwen2Config,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
    Qwen3NextConfig,
)

from snugllm.checkpoint.config import Config
from snugllm.model.families import read_model
from tests.support import kimi_k3, newest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _shape(vocab, hidden, heads, kv_heads, width, layers, **rope):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0} | rope,
    }


def _latent(query_rank, rank, nope, rope, value):
    names = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return dict(zip(names, (query_rank, rank, nope, rope, value), strict=True))


def _experts(count, top_k, width, groups=1, top_groups=1):
    names = ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "n_group", "topk_group")
    return dict(zip(names, (count, top_k, width, groups, top_groups), strict=True))


def _delta_net(key_heads, value_heads, key_dim, value_dim, taps=4):
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    sizes = (key_heads, value_heads, key_dim, value_dim, taps)
    return {f"linear_{name}": size for name, size in zip(names, sizes, strict=True)}


_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}


def _gemma(vocab, hidden, heads, kv_heads, width, layer_types, **fields):
    sizes = _shape(vocab, hidden, heads, kv_heads, width, len(layer_types)) | {"rope_parameters": None}
    kinds = [f"{kind}_attention" for kind in layer_types]
    return Gemma4TextConfig(**sizes, layer_types=kinds, hidden_size_per_layer_input=0, **fields)


_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


# With few heads, many keys would score exactly 0, and each implementation may break such ties in its own way.
_INDEXER = {"index_n_heads": 30, "index_head_dim": 20, "index_topk": 21}
_K31_INDEXER = {
    "dsa_layers": [3],
    "index_num_heads": 30,
    "index_head_dim": 20,
    "index_topk": 21,
    "index_k_norm_type": "layernorm",
}
_SMALL_K3 = {
    "vocab_size": 211,
    "hidden_size": 50,
    "intermediate_size": 77,
    "max_position_embeddings": 4096,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "attn_res_block_size": 2,
    "activation_situ_beta": 1.5,  # Random inputs reach these caps.
    "activation_situ_linear_beta": 2.5,
    "num_experts": 7,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 21,
    "routed_expert_hidden_size": 38,
    "routed_scaling_factor": 1.5,
    **_latent(22, 26, 14, 6, 18),
    **kimi_k3.linear_attention(3, heads=5, head_dim=12),
}


# No size is a power of two, and each option of each family is on in one of these or in REAL_WIDTH.
SMALL = {
    "llama": LlamaConfig(
        **_shape(211, 60, 6, 2, 77, 2, **_LLAMA3), attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2
    ),
    "qwen3": Qwen3Config(**_shape(211, 50, 5, 1, 77, 2), head_dim=24, tie_word_embeddings=True),
    "qwen3_moe": Qwen3MoeConfig(
        **_shape(211, 50, 3, 3, 77, 4),
        head_dim=12,
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=21,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
    ),
    "granitemoe": GraniteMoeConfig(
        **_shape(211, 60, 6, 3, 21, 2),
        num_local_experts=5,
        num_experts_per_tok=2,
        attention_bias=True,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    ),
    "qwen2": Qwen2Config(**_shape(211, 60, 3, 1, 77, 2, **_YARN)),
    "mixtral": MixtralConfig(**_shape(211, 60, 6, 2, 21, 2), num_local_experts=5, head_dim=14),
    "mixtral_window": MixtralConfig(**_shape(211, 60, 6, 2, 21, 2), num_local_experts=5, sliding_window=21),
    "qwen3_window": Qwen3Config(
        **_shape(211, 50, 6, 3, 77, 3),
        head_dim=24,
        use_sliding_window=True,
        sliding_window=19,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "qwen3_next": Qwen3NextConfig(
        **_shape(211, 50, 6, 2, 77, 3, partial_rotary_factor=0.25),
        **_delta_net(3, 6, 10, 14, taps=3),
        head_dim=24,
        full_attention_interval=2,
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=21,
        shared_expert_intermediate_size=35,
        mlp_only_layers=[1],
    ),
    "qwen3_5": Qwen3_5TextConfig(
        **_shape(211, 50, 6, 3, 77, 2, partial_rotary_factor=0.5),
        **_delta_net(2, 6, 12, 12),
        **_HYBRID,
        head_dim=20,
        tie_word_embeddings=True,
    ),
    "qwen3_5_moe": Qwen3_5MoeTextConfig(
        **_shape(211, 50, 6, 2, 77, 2, partial_rotary_factor=0.25),
        **_delta_net(5, 10, 20, 20),
        **_HYBRID,
        head_dim=24,
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=21,
        shared_expert_intermediate_size=21,
    ),
    "gemma4": _gemma(
        *(211, 50, 6, 3, 77, ["sliding", "full"]),
        head_dim=12,
        global_head_dim=24,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=19,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=21,
        final_logit_softcapping=3.0,
    ),
    "gpt_oss": GptOssConfig(
        **_shape(211, 50, 6, 3, 42, 2, **_YARN, truncate=False),
        head_dim=20,
        sliding_window=19,
        num_local_experts=7,
        num_experts_per_tok=3,
        swiglu_limit=0.9,
    ),
    "minimax_m2": MiniMaxM2Config(
        **_shape(211, 50, 6, 2, 21, 2, partial_rotary_factor=0.5),
        **_NO_TOKENS,
        head_dim=20,
        num_local_experts=7,
        num_experts_per_tok=3,
    ),
    "glm4_moe": Glm4MoeConfig(
        **_shape(211, 50, 6, 2, 77, 3, partial_rotary_factor=0.5),
        **_experts(7, 3, 21),
        head_dim=20,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "glm4_moe_lite": Glm4MoeLiteConfig(
        **_shape(211, 50, 5, 5, 77, 3),
        **_latent(22, 26, 14, 6, 18),
        **_experts(7, 2, 21),
        mlp_layer_types=["sparse", "dense", "sparse"],
        rope_interleave=False,
        norm_topk_prob=False,
        rms_norm_eps=1e-2,
    ),
    "deepseek_v2": DeepseekV2Config(
        **_shape(211, 60, 3, 3, 77, 2, **_YARN, mscale=0.707, mscale_all_dim=0.707, beta_fast=1.0),
        **_latent(None, 26, 14, 12, 10),
        **_experts(15, 4, 21, groups=5, top_groups=2),
        topk_method="group_limited_greedy",
        routed_scaling_factor=3.0,
        first_k_dense_replace=1,
        mlp_bias=True,
    ),
    "deepseek_v3": DeepseekV3Config(
        **_shape(211, 50, 6, 6, 77, 3, **_YARN, mscale=1.3, mscale_all_dim=0.9, truncate=False),
        **_latent(22, 26, 14, 12, 10),
        **_experts(15, 4, 21, groups=3, top_groups=2),
        first_k_dense_replace=1,
        attention_bias=True,
    ),
    "deepseek_v32": DeepseekV32Config(
        **_shape(211, 50, 6, 6, 77, 2, **_YARN, mscale=1.3, mscale_all_dim=0.9),
        **_latent(22, 26, 14, 12, 10),
        **_experts(15, 4, 21, groups=3, top_groups=2),
        **_INDEXER,
        first_k_dense_replace=1,
    ),
    "glm_moe_dsa": GlmMoeDsaConfig(
        **_shape(211, 50, 5, 5, 77, 4),
        **_latent(22, 26, 14, 6, 18),
        **_experts(7, 2, 21),
        **_INDEXER,
        indexer_types=["full", "shared", "full", "shared"],
        first_k_dense_replace=1,
    ),
    "kimi_k3": kimi_k3.KimiK3Config(_SMALL_K3),
    "kimi_k31": kimi_k3.KimiK3Config(_SMALL_K3, dsa_config=_K31_INDEXER),
    **newest.SMALL,
}

# These are a few layers of a published model of each family, from SmolLM2-135M, Qwen3-4B, Qwen3-30B-A3B and
# granite-3.1-1b-a400m on. All but those four have a small vocabulary, and the widest have few experts.
REAL_WIDTH = {
    "llama": LlamaConfig(**_shape(49152, 576, 9, 3, 1536, 2), tie_word_embeddings=True),
    "qwen3": Qwen3Config(**_shape(151936, 2560, 32, 8, 9728, 2), head_dim=128, tie_word_embeddings=True),
    "qwen3_moe": Qwen3MoeConfig(
        **_shape(151936, 2048, 32, 4, 6144, 2),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "granitemoe": GraniteMoeConfig(
        **_shape(49155, 1024, 16, 8, 512, 2),
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=0.015625,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
        tie_word_embeddings=True,
    ),
    "qwen2": Qwen2Config(**_shape(5000, 3584, 28, 4, 18944, 2)),
    "mixtral": MixtralConfig(**_shape(5000, 4096, 32, 8, 14336, 2), num_local_experts=4),
    "glm4_moe": Glm4MoeConfig(
        **_shape(5000, 5120, 96, 8, 12288, 2, partial_rotary_factor=0.5),
        **_experts(20, 8, 1536),
        head_dim=128,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "glm4_moe_lite": Glm4MoeLiteConfig(**_shape(5000, 2048, 20, 20, 10240, 2)),
    "deepseek_v2": DeepseekV2Config(
        **_shape(5000, 2048, 16, 16, 10944, 2, **_YARN, mscale=0.707, mscale_all_dim=0.707),
        **_latent(None, 512, 128, 64, 128),
        **_experts(64, 6, 1408),
        first_k_dense_replace=1,
    ),
    "deepseek_v3": DeepseekV3Config(
        **_shape(5000, 7168, 128, 128, 18432, 2, **_YARN, mscale=1.0, mscale_all_dim=1.0),
        **_experts(24, 8, 2048, groups=8, top_groups=4),
        first_k_dense_replace=1,
    ),
    "minimax_m2": MiniMaxM2Config(
        **_shape(5000, 3072, 48, 8, 1536, 2, partial_rotary_factor=0.5), **_NO_TOKENS, num_local_experts=32
    ),
    "qwen3_next": Qwen3NextConfig(**_HYBRID, vocab_size=5000, num_hidden_layers=2, num_experts=64),
    "qwen3_5": Qwen3_5TextConfig(
        **_shape(5000, 5120, 24, 4, 17408, 2, partial_rotary_factor=0.25), **_delta_net(16, 48, 128, 128), **_HYBRID
    ),
    "qwen3_5_moe": Qwen3_5MoeTextConfig(vocab_size=5000, num_hidden_layers=4, num_experts=64),
    "gemma4": _gemma(
        *(5000, 2816, 16, 8, 2112, ["sliding", "full"]),
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        enable_moe_block=True,
        num_experts=32,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    ),
    "gpt_oss": GptOssConfig(vocab_size=5000, num_hidden_layers=2, num_local_experts=16, swiglu_limit=2.0),
    "deepseek_v32": DeepseekV32Config(
        **_shape(5000, 7168, 128, 128, 18432, 2, **_YARN, mscale=1.0, mscale_all_dim=1.0),
        **_experts(16, 8, 2048, groups=8, top_groups=4),
        first_k_dense_replace=1,
        index_topk=512,
    ),
    "glm_moe_dsa": GlmMoeDsaConfig(
        **_shape(5000, 6144, 64, 64, 12288, 2),
        n_routed_experts=16,
        first_k_dense_replace=1,
        index_topk=512,
        indexer_types=["full", "shared"],
    ),
    "qwen3_window": Qwen3Config(
        **_shape(5000, 2560, 32, 8, 9728, 2),
        head_dim=128,
        use_sliding_window=True,
        sliding_window=512,
        layer_types=["sliding_attention", "full_attention"],
    ),
}


WITH_STATES = ["qwen3_next", "qwen3_5_moe", "gpt_oss", "gemma4", "kimi_k31", *newest.SMALL]
"""These families keep both pages and states in their published models."""


def changed(family, **changes):
    """Return a small config with other values in some fields."""
    if family in newest.MAKERS:
        return newest.MAKERS[family](**changes)
    return type(SMALL[family])(**SMALL[family].to_dict() | changes)


def _gemma_gain(name, width):
    """Gemma does not divide its scores by the root of their width, and does so divide its router's input."""
    if name.endswith("k_norm.weight"):
        return width**-0.5
    return width**0.5 if name.endswith("router.scale") else 1


@torch.no_grad()
def save_random(config, folder, *, device="cpu", dtype=torch.float32, **save_options):
    """Norms and biases are not constant, and each product keeps its input's scale."""
    if config.model_type == "kimi_k3":
        return kimi_k3.save_random(config, folder, dtype)
    torch.manual_seed(0)
    with torch.device(device):
        model = newest.model_class(config.model_type).from_config(config, dtype=dtype)
    newest.fill_hash_tables(model)
    for name, parameter in model.state_dict().items():
        if not parameter.is_floating_point():
            continue
        if name.endswith("A_log"):  # Some heads remember for thousands of tokens, and some for one.
            parameter.uniform_(-9, 1)
        elif config.model_type.startswith("gemma4") and parameter.dim() == 1:
            parameter.normal_(1, 0.3).mul_(_gemma_gain(name, len(parameter)))
        elif parameter.dim() == 1:
            parameter.normal_(1 if "norm" in name else 0, 0.1 if "correction" in name else 0.3)
        elif parameter.dim() > 1:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, **save_options)
    return folder


def spec_of(config, **overrides):
    return read_model(Config(config.to_dict() | {"dtype": "bfloat16"} | overrides, "the test's config"))


def greedy_cases(model):
    """Greedy answers of transformers in float32, with the gap between the top two logits at each token."""
    name = {SMOLLM2: "smollm2", GRANITE: "granite"}[model]
    return json.loads((Path(__file__).parents[1] / "data" / f"greedy-{name}.json").read_text(encoding="utf-8"))
