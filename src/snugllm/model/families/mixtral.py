"""Mixtral is Llama with experts in every layer, and may have a window in every layer."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import (
    read_attention,
    read_window,
)
from snugllm.model.readers.mlp import read_moe
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps
from snugllm.model.spec import Layer, ModelSpec, Sublayer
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

    def layer(index: int) -> Layer:
        return Layer(
            name=f"model.layers.{index}",
            sublayers=(
                Sublayer(norm="input_layernorm", block=attention),
                Sublayer(norm="post_attention_layernorm", block=moe),
            ),
        )

    layers = [layer(index) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config, 1e-5)), attention.rope)


READERS = {"mixtral": read}
