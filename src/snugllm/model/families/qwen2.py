"""Qwen2 and 2.5 are Llama with a bias on queries, keys and values. Some layers may have a window."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.attention import (
    read_attention,
    read_layer_windows,
    read_switched_window,
)
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    attention = replace(read_attention(config, "self_attn", reads_windows=True), qkv_bias=True, out_bias=False)
    windows = read_layer_windows(config, read_switched_window(config))
    mlp = read_mlp(config, "mlp")
    layers = [usual_layer(index, replace(attention, window=window), mlp) for index, window in enumerate(windows)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope)


READERS = {"qwen2": read}
