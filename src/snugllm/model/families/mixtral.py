"""Mixtral is Llama with experts in every layer, and may have a window in every layer."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import (
    read_attention,
    read_window,
)
from snugllm.model.readers.mlp import read_moe
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec

NAMES = MoeNames(
    router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    expert="block_sparse_moe.experts.{}",
    gate_projection="w1",
    up_projection="w3",
    down_projection="w2",
)


def read(config: Config) -> ModelSpec:
    attention = replace(read_attention(config, "self_attn", theta=1e6, reads_windows=True), window=read_window(config))
    moe = read_moe(config, NAMES, width_field="intermediate_size", renormalise=True)
    layers = [usual_layer(index, attention, moe) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config, 1e-5)), attention.rope)


READERS = {"mixtral": read}
