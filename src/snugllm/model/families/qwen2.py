"""Qwen2 and 2.5 are Llama with a bias on queries, keys and values. Some layers may have a window."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.attention import (
    read_attention,
    read_layer_windows,
    read_switched_window,
)
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps
from snugllm.model.spec import Layer, ModelSpec, Sublayer
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    attention = replace(read_attention(config, "self_attn", reads_windows=True), qkv_bias=True, out_bias=False)
    windows = read_layer_windows(config, read_switched_window(config))
    mlp = read_mlp(config, "mlp")

    def layer(index: int) -> Layer:
        return Layer(
            name=f"model.layers.{index}",
            sublayers=(
                Sublayer(norm="input_layernorm", block=replace(attention, window=windows[index])),
                Sublayer(norm="post_attention_layernorm", block=mlp),
            ),
        )

    layers = [layer(index) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope)


READERS = {"qwen2": read}
