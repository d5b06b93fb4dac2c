"""Qwen3.8-Flash-Next has Qwen3.5's tensors, and those of gated streams, of indexers and of one table of n-grams."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

from gguf import Keys

from snugllm.checkpoint.gguf import delta_net, fields, sparse, streams
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.rearranged import JoinedRows
from snugllm.checkpoint.gguf.tensors import Conversion
from snugllm.checkpoint.stored import StoredTensor

_RANK = f"{streams.SECTION}.low_rank"

_NGRAMS = "{arch}.ple"
_NGRAM_LAYERS = f"{_NGRAMS}.layers"
_LONGEST = f"{_NGRAMS}.ngram_size"
_HEADS = f"{_NGRAMS}.heads_per_ngram"
_TAPS = f"{_NGRAMS}.conv_kernel"
_MULTIPLIERS = f"{_NGRAMS}.layer_multipliers"
_OFFSETS = f"{_NGRAMS}.head_offsets"
_SIZES = f"{_NGRAMS}.head_vocab_sizes"
_BOUNDARY = f"{_NGRAMS}.eos_token_id"
_IMAGE = f"{_NGRAMS}.image_token_id"  # Text has no use for it.
_NGRAM_KEYS = (_NGRAM_LAYERS, _LONGEST, _HEADS, _TAPS, _MULTIPLIERS, _OFFSETS, _SIZES, _BOUNDARY, _IMAGE)

_TABLE = "per_layer_token_embd.weight"
_READING = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_GATES = {**_READING, "inject": "block_inject_weight"}
_NGRAM_NORMS = ("norm_key", "norm_query", "norm_conv")
_NAMES = {
    **{f"hc_attn_{name}": f"attn_hyper_connection.{own}" for name, own in _GATES.items()},
    **{f"hc_ffn_{name}": f"mlp_hyper_connection.{own}" for name, own in _GATES.items()},
    **{f"nextn.hc_head_{name}": f"hyper_connection_mixer.{own}" for name, own in _READING.items()},
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_conv1d": "ple.conv1d",
    **{f"ple_{norm}": f"ple.{norm}" for norm in _NGRAM_NORMS},
}
_OUTER_NAMES = {
    f"output_hc_{name}.weight": f"model.hyper_connection_mixer.{own}.weight" for name, own in _READING.items()
}
_MTP_NAMES = {
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
_RAISED_NORMS = tuple(f"{name}.weight" for name in ("hc_norm", *_NGRAM_NORMS))


def qwen4_exp(metadata: Metadata) -> tuple[Fields, Conversion]:
    streams.refuse_other_streams(metadata, _RANK)
    config, qwen3_5 = delta_net.qwen3_5_moe(metadata)
    config |= {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",  # The file does not say, and the published model has it.
        "hc_count": metadata.get(streams.COUNT, int),
        "hc_lowrank": metadata.get(_RANK, int),
        **_indexer(metadata),
    }
    conversion = replace(
        qwen3_5,
        names={**qwen3_5.names, **_NAMES},
        outer_names=_OUTER_NAMES,
        raised_norms=qwen3_5.raised_norms + _RAISED_NORMS,
        undo=partial(_undo, qwen3_5),
        mtp_names={**_MTP_NAMES, **qwen3_5.mtp_names},
    )
    if not metadata.get(_NGRAM_LAYERS, list[int], []):
        return config, conversion
    config |= _ngrams(metadata)
    table = f"model.layers.{config['ple_layer_ids'][0] - 1}.ple.ple_embedding.ngram_embedding.weight"
    unpad = partial(_unpad, table, sum(config["ngram_heads_vocab_sizes"]))
    return config, replace(conversion, outer_names={**_OUTER_NAMES, _TABLE: table}, finish=unpad)


def _indexer(metadata: Metadata) -> Fields:
    """Every layer of attention has an indexer, even if the file gives it a ratio of 0.

    The converter writes that 0 for all but the layer of multi-token prediction, if transformers calls them
    `indexed_attention`. A file with no other ratio gets the family's default, which is the published model's.
    """
    sparse.refuse_other_indexers(metadata)
    ratios = set(metadata.get(streams.COMPRESS_RATIOS, list[int])) - {0}
    if len(ratios) > 1:
        raise metadata.unsupported(f"groups of several sizes ({metadata.spelling(streams.COMPRESS_RATIOS)})")
    return {
        "indexer_n_heads": metadata.get(Keys.Attention.Indexer.HEAD_COUNT, int),
        "indexer_head_dim": metadata.get(Keys.Attention.Indexer.KEY_LENGTH, int),
        "indexer_budget": metadata.get(Keys.Attention.Indexer.TOP_K, int),
        "indexer_compress_ratio": max(ratios, default=None),
    }


def _ngrams(metadata: Metadata) -> Fields:
    """Return the fields of the embedding of n-grams. The family checks its hashes' sizes against those it derives."""
    fields.refuse_other_keys(metadata, _NGRAMS, _NGRAM_KEYS, "another kind of n-grams")
    layer, *others = metadata.get(_NGRAM_LAYERS, list[int])
    if others:  # The file has the hashes and the table of only one.
        raise metadata.unsupported(f"n-grams in several layers of a GGUF file ({metadata.spelling(_NGRAM_LAYERS)})")
    sizes = metadata.get(_SIZES, list[int])
    if not sizes or metadata.get(_OFFSETS, list[int]) != [0, *accumulate(sizes[:-1])]:
        raise metadata.unsupported(f"hashes whose rows do not follow each other ({metadata.spelling(_OFFSETS)})")
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": metadata.get(_LONGEST, int),
        "heads_per_ngram": metadata.get(_HEADS, int),
        "ple_embed_dim": len(sizes) * metadata.get(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, int),
        "ple_conv_kernel_size": metadata.get(_TAPS, int),
        "ple_layer_multipliers": metadata.get(_MULTIPLIERS, list[int]),
        "eos_token_id": metadata.get(_BOUNDARY, int),
        "ngram_vocab_size_base": sizes[0],
        "ngram_heads_vocab_sizes": sizes,
        "make_ngram_vocab_size_divisible_by": 1,
        "split_ngram_parts": 1,
    }


def _unpad(name: str, rows: int, tensors: dict[str, StoredTensor]) -> None:
    """Leave the table's padding on disk, since the file does not say to what it was rounded."""
    if name in tensors and tensors[name].shape[0] > rows > 0:
        tensors[name] = tensors[name].rows(range(rows))


def _undo(qwen3_5: Conversion, layer: LayerTensors) -> None:
    qwen3_5.undo(layer)
    config = layer.config
    for gates in ("hc_attn", "hc_ffn"):
        heights = {f"{gates}_down": config.count("hc_lowrank"), f"{gates}_inject": config.count("hc_count")}
        layer.part(f"{gates}_down_inject", **heights)
    if {"indexer.q_proj.weight", "indexer.k_proj.weight"} <= layer.tensors.keys():
        head_dim = config.count("indexer_head_dim")
        hidden = config.count("hidden_size")
        queries = layer.take("indexer.q_proj.weight", config.count("indexer_n_heads") * head_dim, hidden)
        keys = layer.take("indexer.k_proj.weight", head_dim, hidden)
        layer.put("indexer.qk_proj.weight", JoinedRows.of(queries, keys))
    layer.part_mtp_projection()
