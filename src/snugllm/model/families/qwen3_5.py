"""Qwen3.5 to 3.8 have Qwen3-Next's layers, with experts in all or in none. Their vision tower stays on disk."""

from snugllm.checkpoint.config import Config
from snugllm.model.families.qwen3_next import read_experts, read_hybrid
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import with_text_names, with_vision
from snugllm.model.spec import BlockSpec, ModelSpec


def read_dense(config: Config) -> ModelSpec:
    return _read(config, read_mlp(config, "mlp"))


def read_sparse(config: Config) -> ModelSpec:
    if config.get("mlp_only_layers", list[int], []) or not config.get("norm_topk_prob", bool, True):
        raise config.unsupported("mlp_only_layers, or norm_topk_prob false, in this family")
    return _read(config, read_experts(config, renormalise=True))


def _read(config: Config, feed_forward: BlockSpec) -> ModelSpec:
    # For text, the three axes of its multimodal rotary positions are equal, which makes them ordinary ones.
    model = read_hybrid(config, lambda _: feed_forward, by_key_head=False)
    return with_text_names(model)


READERS = {
    "qwen3_5": with_vision(read_dense),
    "qwen3_5_text": read_dense,
    "qwen3_5_moe": with_vision(read_sparse),
    "qwen3_5_moe_text": read_sparse,
}
