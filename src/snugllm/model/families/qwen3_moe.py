"""Qwen3-MoE: Qwen3's attention, with experts in all layers or in some."""

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_attention, read_decoder, read_moe
from snugllm.spec.model import MlpSpec, ModelSpec, MoeSpec


def read(config: Config) -> ModelSpec:
    moe = read_moe(config, "moe_intermediate_size", renormalise=config.get("norm_topk_prob", bool, False))
    dense_layers = config.get("mlp_only_layers", list[int], [])
    sparse_step = config.count("decoder_sparse_step", 1)

    def mlp(layer: int) -> MlpSpec | MoeSpec:
        dense = layer in dense_layers or (layer + 1) % sparse_step != 0
        return MlpSpec(config.count("intermediate_size")) if dense else moe

    return read_decoder(config, read_attention(config, qk_norm=True), mlp)
