"""DeepSeek-V3.2 is V3 with sparse attention, and an indexer in every layer."""

from snugllm.checkpoint.config import Config
from snugllm.model.families.deepseek import LATENT_EPS, read_layers, read_sigmoid_experts, with_mtp
from snugllm.model.readers.attention import read_latent
from snugllm.model.readers.indexer import read_sparse_layers
from snugllm.model.readers.model import read_decoder, read_eps
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    latent = read_latent(config, "self_attn", norm_eps=LATENT_EPS)
    attentions = read_sparse_layers(config, latent, index_heads=64, interleaved=False)
    moe = read_sigmoid_experts(config, scale=2.5, groups=8, top_groups=4)
    layers = read_layers(config, attentions, moe, dense_layers=3)
    return with_mtp(config, read_decoder(config, layers, PreNormSpec(read_eps(config)), latent.rope))


READERS = {"deepseek_v32": read}
