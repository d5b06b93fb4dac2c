"""GLM-5.3-Flash has mixed residual streams, Kimi's delta rule in most layers, and sparse attention in the others.

That attention has no rotary positions, and its indexer scores groups of tokens. The vision tower stays on disk.
"""

from dataclasses import replace

from snugllm.checkpoint.config import FULL, LINEAR, Config
from snugllm.model.blocks.kimi_delta import KimiDeltaSpec
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeSpec
from snugllm.model.blocks.sparse_attention import SparseSpec
from snugllm.model.families.deepseek import read_layers, read_sigmoid_experts, with_mtp
from snugllm.model.readers.attention import read_latent, read_layer_types, require_layer_types
from snugllm.model.readers.delta import read_kimi_delta
from snugllm.model.readers.indexer import SPARSE_TYPES, read_indexing, read_sparse
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, with_text_names, with_vision
from snugllm.model.readers.streams import read_clamped_silu, read_mixed, read_ratio
from snugllm.model.spec import BlockSpec, ModelSpec
from snugllm.spec.activation import Activation

_DELTA_FIELDS = {
    "num_heads": ("linear_num_heads", 64),
    "head_dim": ("linear_head_dim", 128),
    "short_conv_kernel_size": ("linear_conv_kernel_dim", 4),
    "gate_lower_bound": ("linear_lower_bound", -5.0),
}
"""These are the fields of `linear_attn_config`, each with the name and the default that transformers gives it."""


def read(config: Config) -> ModelSpec:
    eps = read_eps(config, 1e-5)
    activation = read_clamped_silu(config)
    sparse = _read_sparse(config, eps)
    mlp = MlpSpec("mlp", width=config.count("intermediate_size", 12288), activation=activation)
    attentions = _read_attentions(config, sparse, _read_delta(config, eps))
    layers = read_layers(config, attentions, _read_experts(config, activation), dense_layers=3, mlp=mlp)
    stream = read_mixed(config, eps, final_norm="model.norm", final_mixer=None)
    model = read_decoder(config, layers, stream, sparse.latent.rope)
    return with_text_names(with_mtp(config, model, attention=sparse))


def _read_attentions(config: Config, sparse: SparseSpec, delta: KimiDeltaSpec) -> list[BlockSpec]:
    """Return each layer's first block."""
    indices = layer_indices(config)
    kinds = read_layer_types(config, [FULL if index % 4 == 3 else LINEAR for index in indices])[: len(indices)]
    require_layer_types(config, kinds, known=(LINEAR, FULL, *SPARSE_TYPES))
    has_indexers = read_indexing(config, sparse_layers=[index for index in indices if kinds[index] != LINEAR])
    return [
        delta if kind == LINEAR else sparse if has_indexer else replace(sparse, indexer=None)
        for kind, has_indexer in zip(kinds, has_indexers, strict=True)
    ]


def _read_sparse(config: Config, eps: float) -> SparseSpec:
    if config.get("qk_rope_head_dim", int, 0) != 0:
        raise config.unsupported("rotary positions in this family")
    for field in ("mhc", "index_kpool_compress", "index_kpool_always_select_tail"):
        if not config.get(field, bool, True):
            raise config.unsupported(f"{field} false in this family")
    latent = read_latent(config, "self_attn", norm_eps=eps, rotates=False)
    sparse = read_sparse(config, latent, index_heads=32, interleaved=False)
    pool = read_ratio(config, "index_kpool", 16)
    if sparse.top_k % pool:
        raise config.error(f"index_topk must be a multiple of index_kpool, {pool}")
    return replace(sparse, pool=pool)


def _read_delta(config: Config, eps: float) -> KimiDeltaSpec:
    defaults = {name: config.only(flat).get(flat, usual) for name, (flat, usual) in _DELTA_FIELDS.items()}
    if config.is_null("linear_lower_bound") and not config.only("linear_attn_config"):
        del defaults["gate_lower_bound"]
    fields = config.section("linear_attn_config").with_defaults(defaults)
    if not fields.get("safe_gate", bool, True):
        raise config.unsupported("safe_gate false in this family")
    return replace(read_kimi_delta(fields, eps), has_low_rank_gate=True)


def _read_experts(config: Config, activation: Activation) -> MoeSpec:
    moe = read_sigmoid_experts(config, scale=2.5)
    return replace(moe, activation=activation, shared=moe.shared and replace(moe.shared, activation=activation))


READERS = {"glm5_next": with_vision(read), "glm5_next_text": read}
