"""Qwen2 and 2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder
from snugllm.spec.model import MlpSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.count("intermediate_size"))
    return read_decoder(config, replace(read_attention(config), qkv_bias=True, out_bias=False), lambda _: mlp)
