"""Llama is the plain dense decoder. Other models, such as SmolLM2, share its shape."""

from snugllm.checkpoint.config import Config
from snugllm.model.readers.attention import (
    read_attention,
)
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps
from snugllm.model.spec import Layer, ModelSpec, Sublayer
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    attention = read_attention(config, "self_attn")
    mlp = read_mlp(config, "mlp", bias=config.get("mlp_bias", bool, False))

    def layer(index: int) -> Layer:
        return Layer(
            name=f"model.layers.{index}",
            sublayers=(
                Sublayer(norm="input_layernorm", block=attention),
                Sublayer(norm="post_attention_layernorm", block=mlp),
            ),
        )

    layers = [layer(index) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope)


READERS = {"llama": read}
