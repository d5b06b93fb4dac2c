"""GLM-5.3-Flash has Kimi's tensors in its layers of the delta rule, and GLM-5's in the others."""

from gguf import Keys

from snugllm.checkpoint.config import FULL, LINEAR
from snugllm.checkpoint.gguf import fields, kimi, sparse, streams
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import Conversion

_POOL = "{arch}.attention.indexer.kpool"
_READS_TAIL = "{arch}.attention.indexer.kpool_select_tail"
_INDEX_KEY_EPS = 1e-6

_NAMES = {
    **streams.MIXER_NAMES,
    **kimi.DELTA_RULE_NAMES,
    "ssm_g_a": "self_attn.g_a_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    **sparse.INDEXER_NAMES,
    "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
    "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
}


def glm5_next(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "glm5_next",
        "text_config": {},  # It inherits all the other fields.
        "layer_types": [FULL if is_latent else LINEAR for is_latent in kimi.has_latent_attention(metadata)],
        **_delta_rule(metadata),
        **sparse.layers(metadata),
        **_indexer(metadata),
        **streams.mixed(metadata),
        "swiglu_limit": streams.swiglu_limit(metadata),
    }
    return config, Conversion(_NAMES, undo=_undo)


def _delta_rule(metadata: Metadata) -> Fields:
    """Return the fields under transformers' names, since only those can say that the decay has no bound."""
    section = kimi.delta_rule(metadata)
    return {
        "linear_num_heads": section["num_heads"],
        "linear_head_dim": section["head_dim"],
        "linear_conv_kernel_dim": section["short_conv_kernel_size"],
        "linear_lower_bound": section.get("gate_lower_bound"),
    }


def _indexer(metadata: Metadata) -> Fields:
    sparse.refuse_other_indexers(metadata, sparse.INDEXER_TYPES, _POOL, _READS_TAIL)
    fields.require_value(metadata, _READS_TAIL, True, "attention that skips the group of the newest tokens")
    fields.require_value(metadata, Keys.Attention.LAYERNORM_EPS, _INDEX_KEY_EPS, "another epsilon in the indexer")
    has_indexers = [True] * len(fields.layer_indices(metadata))
    if sparse.INDEXER_TYPES in metadata:
        has_indexers = fields.layer_marks(metadata, sparse.INDEXER_TYPES)
    return {
        "index_kpool": metadata.get(_POOL, int),
        "indexer_types": sparse.indexer_types(has_indexers),
        "index_share_for_mtp_iteration": True,  # The file does not say, and the published model has it.
    }


def _undo(layer: LayerTensors) -> None:
    kimi.restore_delta_rule(layer, layer.config.count("linear_num_heads") * layer.config.count("linear_head_dim"))
    sparse.drop_idle_indexer(layer)
