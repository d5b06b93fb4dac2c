"""GLM-4.5 to 4.7 have DeepSeek-V3's layers, with grouped-query attention or, in Flash, latent attention."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.attention import QkNorm
from snugllm.model.families.deepseek import read_layers, read_sigmoid_experts, with_mtp
from snugllm.model.readers.attention import (
    read_attention,
    read_latent,
)
from snugllm.model.readers.model import read_decoder, read_eps
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    eps = read_eps(config, 1e-5)
    qk_norm = QkNorm("head", eps) if config.get("use_qk_norm", bool, False) else None
    attention = replace(read_attention(config, "self_attn", qk_norm=qk_norm, rotary_share=0.5), out_bias=False)
    layers = read_layers(config, attention, read_sigmoid_experts(config, scale=1.0), dense_layers=1)
    return with_mtp(config, read_decoder(config, layers, PreNormSpec(eps), attention.rope), passes_on_norm=False)


def read_flash(config: Config) -> ModelSpec:
    # The latents' norms take the config's epsilon. Z.ai publishes no model code with these weights, but its training
    # code does so: THUDM/slime's scripts/models/glm4.7-30B-A3B.sh builds the model on Megatron's latent attention,
    # which gives those norms the `layernorm_epsilon` of all the others. vLLM and SGLang agree. transformers has 1e-6
    # only because its Glm4MoeLiteAttention inherits DeepSeek's unchanged.
    eps = read_eps(config, 1e-5)
    attention = read_latent(config, "self_attn", norm_eps=eps)
    layers = read_layers(config, attention, read_sigmoid_experts(config, scale=1.8), dense_layers=1)
    return with_mtp(config, read_decoder(config, layers, PreNormSpec(eps), attention.rope), passes_on_norm=False)


READERS = {"glm4_moe": read, "glm4_moe_lite": read_flash}
