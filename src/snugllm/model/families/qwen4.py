"""Qwen3.8-Flash-Next and Qwen4 have Qwen3.5's layers over gated residual streams, with an indexer in attention.

A few layers begin with an embedding of n-grams. The vision tower stays on disk.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import isqrt

from snugllm.checkpoint.config import FULL, LINEAR, Config
from snugllm.kernels.indexer.top_k import MOST_CHOSEN
from snugllm.model.blocks.delta_rule import MOST_TAPS
from snugllm.model.blocks.indexed_attention import IndexedSpec
from snugllm.model.blocks.moe import MoeSpec
from snugllm.model.blocks.ngrams import NgramEmbeddingSpec
from snugllm.model.drafters.parts import NormStyle
from snugllm.model.drafters.stream_mtp import StreamMtpLayer
from snugllm.model.families.qwen3_next import read_experts, read_gated_attention, read_hybrid_types
from snugllm.model.readers.delta import read_delta_net
from snugllm.model.readers.indexer import MOST_INDEX_HEADS, read_index_head_dim
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, with_text_names, with_vision
from snugllm.model.readers.streams import MOST_STREAMS, read_ratio
from snugllm.model.spec import BlockSpec, Layer, ModelSpec, Sublayer
from snugllm.model.streams.gated import GatedSpec
from snugllm.model.weights.tables import TABLE_FORMATS
from snugllm.spec.sizes import round_up

_INDEXED = (FULL, "indexed_attention", "qwen_sparse_attention")  # transformers has had all three in `layer_types`.
_LONGEST_NGRAM = 8
_MOST_HEADS_PER_NGRAM = 32
_MOST_NGRAM_LAYERS = 8
_MOST_SHARDS = 4096
_MOST_ROWS = 2**30  # of a table
_MOST_PADDING = 2**20
_DERIVED = ("ngram_heads_offsets", "ngram_heads_vocab_sizes", "hashstats_", "token_lookup")  # or left by training


def read(config: Config) -> ModelSpec:
    eps = read_eps(config)
    attention = _read_attention(config, eps)
    mixers = {**dict.fromkeys(_INDEXED, attention), LINEAR: read_delta_net(config, gates=("silu", "sigmoid"))}
    moe = read_experts(config, renormalise=config.get("norm_topk_prob", bool, True))
    ngrams = _read_ngrams(config, eps)
    layers = [
        _layer(f"model.layers.{index}", mixers[kind], moe, ngrams.get(index))
        for index, kind in enumerate(read_hybrid_types(config))
    ]
    stream = GatedSpec(
        streams=config.count("hc_count", 4, most=MOST_STREAMS),
        rank=config.count("hc_lowrank", 320),
        eps=eps,
        final_mixer="model.hyper_connection_mixer",
    )
    model = read_decoder(config, layers, stream, attention.attention.rope)
    derived = [f"model.layers.{index}.ple.ple_embedding.{name}" for index in ngrams for name in _DERIVED]
    has_mtp = config.get(config.spelling("mtp_num_hidden_layers", "num_mtp_layers"), int, 1) > 0
    mtp = _mtp(config, _layer("mtp.layers.0", attention, moe), stream) if has_mtp else None
    unused = ("mtp.", f"{stream.final_mixer}.block_inject_weight", *derived)
    return with_text_names(replace(model, skipped=unused, mtp=mtp))


def _layer(name: str, mixer: BlockSpec, moe: MoeSpec, ngrams: NgramEmbeddingSpec | None = None) -> Layer:
    embedding = (Sublayer(norm="ple.norm_query", block=ngrams),) if ngrams else ()
    return Layer(
        name=name,
        sublayers=(
            *embedding,
            Sublayer(norm="attn_hyper_connection", block=mixer),
            Sublayer(norm="mlp_hyper_connection", block=moe),
        ),
    )


def _mtp(config: Config, layer: Layer, stream: GatedSpec) -> StreamMtpLayer:
    return StreamMtpLayer(
        prefix="mtp.",
        layer=layer,
        stream=replace(stream, final_mixer="mtp.hyper_connection_mixer"),
        norms=NormStyle(stream.eps, zero_centred=True),
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        embedding_projection="mtp.fc_embedding",
        hidden_projection="mtp.fc_hidden",
        has_norm_per_stream=True,
        chooses_once=config.get("index_share_for_mtp_iteration", bool, False),
    )


def _read_attention(config: Config, eps: float) -> IndexedSpec:
    if config.count("indexer_kv_heads", 1) != 1:
        raise config.unsupported("an indexer with several KV heads")
    ratio = read_ratio(config, "indexer_compress_ratio", 4)
    attention = read_gated_attention(config, other_layer_types=(LINEAR, *_INDEXED))
    spec = IndexedSpec(
        attention=attention,
        top_k=config.count("indexer_budget", 2048, most=MOST_CHOSEN * ratio),
        ratio=ratio,
        index_heads=config.count("indexer_n_heads", 4, most=MOST_INDEX_HEADS),
        index_head_dim=read_index_head_dim(config, "indexer_head_dim", 256, attention.rope),
        eps=eps,
    )
    if spec.top_k % ratio:
        raise config.error(f"indexer_budget must be a multiple of indexer_compress_ratio, {ratio}")
    return spec


def _read_ngrams(config: Config, eps: float) -> dict[int, NgramEmbeddingSpec]:
    """Return the embeddings by the index of their layer. Each hash has the next prime number of rows."""
    numbers = sorted(set(config.get("ple_layer_ids", list[int], [])))
    if not numbers:
        return {}
    if len(numbers) > _MOST_NGRAM_LAYERS or any(number - 1 not in layer_indices(config) for number in numbers):
        raise config.error(f"ple_layer_ids must list at most {_MOST_NGRAM_LAYERS} of the layers, counted from 1")
    longest = config.count("ngram_size", 3, most=_LONGEST_NGRAM)
    if longest < 2:
        raise config.error("ngram_size must be at least 2")
    heads = (longest - 1) * config.count("heads_per_ngram", 8, most=_MOST_HEADS_PER_NGRAM)
    width = config.count("ple_embed_dim", config.count("hidden_size"))
    if width % heads:
        raise config.error(f"ple_embed_dim, {width}, does not make {heads} equal heads of n-grams")
    boundaries = config.token_ids("eos_token_id")
    if not boundaries or boundaries[0] not in range(config.count("vocab_size")):
        raise config.error("n-grams end at eos_token_id, which must be one of the model's tokens")
    multipliers = config.get("ple_layer_multipliers", tuple[int, ...], ())  # GGUF has these in place of a tensor.
    if multipliers and (len(multipliers) != longest or not all(0 < each < 2**63 for each in multipliers)):
        raise config.error(f"ple_layer_multipliers must be {longest} positive numbers of 63 bits")
    table_type = config.get("ple_embedding_dtype", str, "")
    if table_type and table_type not in TABLE_FORMATS:
        raise config.unsupported(f"the ple_embedding_dtype {table_type}")
    primes = _primes_from(config.count("ngram_vocab_size_base", 20_000_000, most=_MOST_ROWS // heads))

    def ngrams() -> NgramEmbeddingSpec:
        sizes = tuple(islice(primes, heads))
        if config.get("ngram_heads_vocab_sizes", tuple[int, ...], sizes) != sizes:  # GGUF states them.
            raise config.unsupported(f"hashes whose sizes are not {heads} primes in a row (ngram_heads_vocab_sizes)")
        return NgramEmbeddingSpec(
            "ple",
            longest=longest,
            head_sizes=sizes,
            rows=round_up(sum(sizes), config.count("make_ngram_vocab_size_divisible_by", 128, most=_MOST_PADDING)),
            head_dim=width // heads,
            shards=config.count("split_ngram_parts", 512, most=_MOST_SHARDS),
            boundary=boundaries[0],
            taps=config.count("ple_conv_kernel_size", 4, most=MOST_TAPS),
            eps=eps,
            multipliers=multipliers or None,
            stored_as=TABLE_FORMATS.get(table_type),
        )

    return {number - 1: ngrams() for number in numbers}


def _primes_from(first: int) -> Iterator[int]:
    return (number for number in count(max(first, 2)) if all(number % each for each in range(2, isqrt(number) + 1)))


READERS = {
    "qwen4_exp": with_vision(read),
    "qwen4_exp_text": read,
    "qwen4_moe": with_vision(read),
    "qwen4_moe_text": read,
}
