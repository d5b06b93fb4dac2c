"""Qwen3 is Llama with a norm on each query and key head. Some layers may have a window."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.attention import QkNorm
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
    eps = read_eps(config)
    attention = read_attention(config, "self_attn", head_dim=128, qk_norm=QkNorm("head", eps), reads_windows=True)
    windows = read_layer_windows(config, read_switched_window(config))
    mlp = read_mlp(config, "mlp")
    layers = [usual_layer(index, replace(attention, window=window), mlp) for index, window in enumerate(windows)]
    return read_decoder(config, layers, PreNormSpec(eps), attention.rope)


READERS = {"qwen3": read}
