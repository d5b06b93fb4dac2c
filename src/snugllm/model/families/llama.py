"""Llama, and models that share its shape, such as SmolLM2."""

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder
from snugllm.spec.model import MlpSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.count("intermediate_size"), bias=config.get("mlp_bias", bool, False))
    return read_decoder(config, read_attention(config), lambda _: mlp)
