"""Random checkpoints that transformers makes and saves."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GraniteMoeConfig, LlamaConfig, Qwen3Config, Qwen3MoeConfig

from snugllm.checkpoint.config import Config
from snugllm.models import read_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _shape(vocab, hidden, heads, kv_heads, width, layers):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    }


# No size is a power of two, and each option of each family is on in one of these or in REAL_WIDTH.
SMALL = {
    "llama": LlamaConfig(**_shape(211, 60, 6, 2, 77, 2), attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2),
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
}

# Two layers of SmolLM2-135M, Qwen3-4B, Qwen3-30B-A3B and granite-3.1-1b-a400m.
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
}


@torch.no_grad()
def save_random(config, folder, *, device="cpu", dtype=torch.float32, **save_options):
    """Norms and biases are not constant, and each product keeps its input's scale."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(1 if "norm" in name else 0, 0.3)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, **save_options)
    return folder


def spec_of(config, **overrides):
    return read_model(Config(config.to_dict() | {"dtype": "bfloat16"} | overrides, "the test's config"))


def greedy_cases(model):
    """Greedy answers of transformers in float32, with the gap between the top two logits at each token."""
    name = {SMOLLM2: "smollm2", GRANITE: "granite"}[model]
    return json.loads((Path(__file__).parents[1] / "data" / f"greedy-{name}.json").read_text(encoding="utf-8"))
