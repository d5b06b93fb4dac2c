"""Qwen3: Llama with a norm on each query and key head."""

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder
from snugllm.spec.model import MlpSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.count("intermediate_size"))
    return read_decoder(config, read_attention(config, head_dim=128, qk_norm=True), lambda _: mlp)
