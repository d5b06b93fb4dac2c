"""GraniteMoE has experts in every layer, and a multiplier each on embeddings, scores, residuals and logits."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import (
    read_attention,
)
from snugllm.model.readers.mlp import read_moe
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec

NAMES = MoeNames(
    router=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    expert="block_sparse_moe.experts.{}",
)


def read(config: Config) -> ModelSpec:
    attention = replace(read_attention(config, "self_attn"), scale=config.positive("attention_multiplier", 1.0))
    # Granite takes the softmax of the top logits, which equals the top of the softmax, renormalised.
    moe = read_moe(config, NAMES, width_field="intermediate_size", renormalise=True)
    layers = [usual_layer(index, attention, moe) for index in layer_indices(config)]
    stream = PreNormSpec(
        eps=read_eps(config),
        embedding_scale=config.positive("embedding_multiplier", 1.0),
        residual_scale=config.positive("residual_multiplier", 1.0),
    )
    model = read_decoder(config, layers, stream, attention.rope)
    return replace(model, logit_scale=1 / config.positive("logits_scaling", 1.0))


READERS = {"granitemoe": read}
