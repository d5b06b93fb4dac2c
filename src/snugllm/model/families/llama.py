"""Llama is the plain dense decoder. Other models, such as SmolLM2, share its shape."""

from snugllm.checkpoint.config import Config
from snugllm.model.readers.attention import (
    read_attention,
)
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    attention = read_attention(config, "self_attn")
    mlp = read_mlp(config, "mlp", bias=config.get("mlp_bias", bool, False))
    layers = [usual_layer(index, attention, mlp) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope)


READERS = {"llama": read}
