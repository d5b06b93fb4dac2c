"""These read the config fields of sparse attention, which several families share."""

from collections.abc import Sequence
from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.kernels.indexer.top_k import MOST_CHOSEN
from snugllm.model.blocks.indexer import IndexerSpec
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.rotary import NoRope, RopeSpec
from snugllm.model.blocks.sparse_attention import SparseSpec
from snugllm.model.readers.attention import require_layer_types
from snugllm.model.readers.model import layer_indices

MOST_INDEX_HEADS = 256
WIDEST_INDEX_HEAD = 256

SPARSE_TYPES = {"indexed_attention", "deepseek_sparse_attention"}  # transformers has had both names in `layer_types`.
_HAS_INDEXER = {"full": True, "F": True, "shared": False, "S": False}
_KEY_EPS = 1e-6


def read_sparse_layers(config: Config, latent: LatentSpec, *, index_heads: int, interleaved: bool) -> list[SparseSpec]:
    """Return each layer's attention, given a family's defaults for its indexers."""
    require_layer_types(config, config.get("layer_types", list[str], []), known=SPARSE_TYPES)
    indexing = read_sparse(config, latent, index_heads=index_heads, interleaved=interleaved)
    sharing = replace(indexing, indexer=None)
    return [indexing if has_indexer else sharing for has_indexer in read_indexing(config, layer_indices(config))]


def read_sparse(config: Config, latent: LatentSpec, *, index_heads: int, interleaved: bool) -> SparseSpec:
    """Return the attention of a layer that has an indexer."""
    interleaved = config.get("indexer_rope_interleave", bool, interleaved)
    indexer = read_indexer(config, latent.rope, heads=index_heads, interleaved=interleaved, eps=_KEY_EPS)
    return SparseSpec(latent, top_k=config.count("index_topk", 2048, most=MOST_CHOSEN), indexer=indexer)


def read_indexer(config: Config, rope: RopeSpec | NoRope, *, heads: int, interleaved: bool, eps: float) -> IndexerSpec:
    """Return an indexer, given a family's default for its heads."""
    return IndexerSpec(
        "indexer",
        heads=config.count("index_n_heads", heads, most=MOST_INDEX_HEADS),
        head_dim=read_index_head_dim(config, "index_head_dim", 128, rope),
        rope=rope,
        interleaved=interleaved,
        eps=eps,
    )


def read_index_head_dim(config: Config, field: str, default: int, rope: RopeSpec | NoRope) -> int:
    head_dim = config.count(field, default, most=WIDEST_INDEX_HEAD)
    if head_dim < rope.width:
        raise config.error(f"{field} must be at least the {rope.width} channels that turn")
    return head_dim


def read_indexing(config: Config, sparse_layers: Sequence[int]) -> list[bool]:
    """Tell for each layer whether it has an indexer. A config may list that, spell it in letters, or give a period."""
    indices = layer_indices(config)
    field = config.spelling("indexer_types", "index_topk_pattern")
    kinds = config.only(field).get(field)
    if kinds is None:
        period = config.count("index_topk_freq", 1)
        leading = config.get("index_skip_topk_offset", int, 2)
        has_indexers = [max(index - leading + 1, 0) % period == 0 for index in indices]
    else:
        kinds = kinds if isinstance(kinds, str) else config.get(field, list[str])
        if len(kinds) < len(indices) or not _HAS_INDEXER.keys() >= set(kinds):
            raise config.error(f"{field} must say full or shared for each of the {len(indices)} layers")
        has_indexers = [_HAS_INDEXER[kinds[index]] for index in indices]
    if sparse_layers and not has_indexers[sparse_layers[0]]:
        raise config.error("the first layer has no indexer, and no earlier layer's choice to share")
    return has_indexers
