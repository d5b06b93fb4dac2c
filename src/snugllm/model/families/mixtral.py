"""Mixtral: Llama with experts in every layer."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder, read_moe
from snugllm.spec.model import ModelSpec, MoeNames

NAMES = MoeNames(
    router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    expert="block_sparse_moe.experts.{}",
    projections=("w1", "w3", "w2"),
)


def read(config: Config) -> ModelSpec:
    moe = replace(read_moe(config, "intermediate_size", renormalise=True), names=NAMES)
    model = read_decoder(config, read_attention(config, theta=1e6), lambda _: moe, eps=1e-5)
    # Within its sliding window, attention is whole. Snug goes no further.
    return replace(model, max_positions=min(model.max_positions, config.count("sliding_window", model.max_positions)))
