"""DeepSeek-V3.2 and GLM-5 to 5.3 have DeepSeek-V3's tensors, and those of an indexer in some or all of their layers."""

from gguf import Keys

from snugllm.checkpoint.gguf import fields
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import Conversion

INDEXER_TYPES = "{arch}.attention.indexer.types"
"""This key is true for each layer that has an indexer of its own."""

INDEXER_NAMES = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}

_SIZES = (Keys.Attention.Indexer.HEAD_COUNT, Keys.Attention.Indexer.KEY_LENGTH, Keys.Attention.Indexer.TOP_K)
_GLM_5_2_CONTEXT = 2**20


def deepseek_v32(metadata: Metadata) -> tuple[Fields, Conversion]:
    refuse_other_indexers(metadata)
    return {"model_type": "deepseek_v32", **layers(metadata)}, Conversion(INDEXER_NAMES)


def glm_moe_dsa(metadata: Metadata) -> tuple[Fields, Conversion]:
    refuse_other_indexers(metadata, INDEXER_TYPES)
    config = {
        "model_type": "glm_moe_dsa",
        **layers(metadata),
        "indexer_types": indexer_types(_glm_indexing(metadata)),
    }
    return config, Conversion(INDEXER_NAMES, undo=drop_idle_indexer)


def refuse_other_indexers(metadata: Metadata, *understood: str) -> None:
    """Refuse any key of an indexer, other than its sizes and these."""
    fields.refuse_other_keys(metadata, "{arch}.attention.indexer", (*_SIZES, *understood), "another kind of indexer")


def layers(metadata: Metadata) -> Fields:
    """Return the fields of sparse latent attention, and of the experts."""
    return {
        **fields.latent_attention(metadata),
        **fields.grouped_experts(metadata),
        "scoring_func": fields.scoring(metadata, default="sigmoid"),
        **indexer(metadata),
    }


def indexer(metadata: Metadata) -> Fields:
    return {
        "index_n_heads": metadata.get(Keys.Attention.Indexer.HEAD_COUNT, int),
        "index_head_dim": metadata.get(Keys.Attention.Indexer.KEY_LENGTH, int),
        "index_topk": metadata.get(Keys.Attention.Indexer.TOP_K, int),
    }


def indexer_types(has_indexers: list[bool]) -> list[str]:
    return ["full" if has_indexer else "shared" for has_indexer in has_indexers]


def _glm_indexing(metadata: Metadata) -> list[bool]:
    """Tell for each layer whether it has an indexer. The converter says so only if the config had a list of them.

    Older files of GLM-5.2 have an indexer's tensors in every layer. llama.cpp tells them from those of GLM-5 and 5.1
    by their context, and then takes the first three indexers and every fourth after those.
    """
    if INDEXER_TYPES in metadata:
        return fields.layer_marks(metadata, INDEXER_TYPES)
    indices = fields.layer_indices(metadata)
    has_tensors = [metadata.has_tensor(f"blk.{index}.indexer.attn_k.weight") for index in indices]
    if all(has_tensors) and metadata.get(Keys.LLM.CONTEXT_LENGTH, int) >= _GLM_5_2_CONTEXT:
        return [index < 3 or index % 4 == 2 for index in indices]
    return has_tensors


def drop_idle_indexer(layer: LayerTensors) -> None:
    """A layer that shares an earlier choice may still have an indexer's tensors, which llama.cpp never uses."""
    kinds = layer.config.get("indexer_types", list[str])
    if layer.index < len(kinds) and kinds[layer.index] == "shared":
        for name in [name for name in layer.tensors if name.startswith("indexer")]:
            del layer.tensors[name]
