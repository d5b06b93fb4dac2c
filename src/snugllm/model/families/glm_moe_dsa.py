"""GLM-5 to 5.3 have DeepSeek-V3.2's layers. Their indexers rotate neighbours, and later layers may share a choice."""

from snugllm.checkpoint.config import Config
from snugllm.model.families.deepseek import read_layers, read_sigmoid_experts, with_mtp
from snugllm.model.readers.attention import read_latent
from snugllm.model.readers.indexer import read_sparse_layers
from snugllm.model.readers.model import read_decoder, read_eps
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    eps = read_eps(config, 1e-5)
    latent = read_latent(config, "self_attn", norm_eps=eps)  # glm.py says why this is not DeepSeek's epsilon.
    attentions = read_sparse_layers(config, latent, index_heads=32, interleaved=True)
    layers = read_layers(config, attentions, read_sigmoid_experts(config, scale=2.5), dense_layers=3)
    return with_mtp(config, read_decoder(config, layers, PreNormSpec(eps), latent.rope))


READERS = {"glm_moe_dsa": read}
