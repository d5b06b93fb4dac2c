"""GraniteMoE: experts in every layer, and a multiplier each on embeddings, scores, residuals and logits."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder, read_moe
from snugllm.spec.model import ModelSpec, MoeNames

NAMES = MoeNames(
    router=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    expert="block_sparse_moe.experts.{}",
)


def read(config: Config) -> ModelSpec:
    # Granite takes the softmax of the top logits, which equals the top of the softmax, renormalised.
    moe = replace(read_moe(config, "intermediate_size", renormalise=True), names=NAMES)
    attention = replace(read_attention(config), scale=config.positive("attention_multiplier", 1.0))
    return replace(
        read_decoder(config, attention, lambda _: moe),
        embedding_scale=config.positive("embedding_multiplier", 1.0),
        residual_scale=config.positive("residual_multiplier", 1.0),
        logit_scale=1 / config.positive("logits_scaling", 1.0),
    )
