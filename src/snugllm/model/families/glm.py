"""GLM-4.5 to 4.7: DeepSeek-V3's experts, after grouped-query attention or, in Flash, latent attention."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.families.deepseek import read_latent, read_sigmoid_blocks
from snugllm.model.readers.fields import read_attention, read_decoder
from snugllm.spec.model import ModelSpec


def read(config: Config) -> ModelSpec:
    attention = read_attention(config, qk_norm=config.get("use_qk_norm", bool, False), rotary_share=0.5)
    blocks = read_sigmoid_blocks(config, scale=1.0, dense=1)
    return read_decoder(config, replace(attention, out_bias=False), blocks, eps=1e-5)


def read_flash(config: Config) -> ModelSpec:
    # The latents' norms take the config's epsilon. Z.ai publishes no model code with these weights, but its training
    # code does so: THUDM/slime's scripts/models/glm4.7-30B-A3B.sh builds the model on Megatron's latent attention,
    # which gives those norms the `layernorm_epsilon` of all the others. vLLM and SGLang agree. transformers has 1e-6
    # only because its Glm4MoeLiteAttention inherits DeepSeek's unchanged.
    attention = replace(read_latent(config), norm_eps=config.positive("rms_norm_eps", 1e-5))
    return read_decoder(config, attention, read_sigmoid_blocks(config, scale=1.8, dense=1), eps=1e-5)
