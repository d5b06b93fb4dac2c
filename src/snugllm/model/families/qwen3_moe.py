"""Qwen3-MoE has Qwen3's attention, with experts in all layers or in some. A window is in all or in none."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.attention import QkNorm
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import (
    read_attention,
    read_switched_window,
)
from snugllm.model.readers.mlp import read_feed_forward, read_moe
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    eps = read_eps(config)
    attention = read_attention(config, "self_attn", qk_norm=QkNorm("head", eps), reads_windows=True)
    attention = replace(attention, window=read_switched_window(config))
    renormalise = config.get("norm_topk_prob", bool, False)
    moe = read_moe(config, MoeNames(), width_field="moe_intermediate_size", renormalise=renormalise)
    feed_forward = read_feed_forward(config, moe)
    layers = [usual_layer(index, attention, feed_forward(index)) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(eps), attention.rope)


READERS = {"qwen3_moe": read}
