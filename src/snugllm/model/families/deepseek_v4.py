"""DeepSeek-V4 has mixed residual streams, and attends to a window beside compressed keys.

Its first layers choose experts by the token alone. The tensors have DeepSeek's own names.
"""

from dataclasses import replace
from typing import Any

from snugllm.checkpoint.config import SLIDING, Config
from snugllm.checkpoint.quantisers.fp8 import with_deepseeks_names
from snugllm.kernels.indexer.top_k import MOST_CHOSEN
from snugllm.model.blocks.compressed_attention import CompressedSpec
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.drafters.parts import NormStyle
from snugllm.model.drafters.stream_mtp import StreamMtpLayer
from snugllm.model.readers.attention import read_layer_types, require_layer_types
from snugllm.model.readers.indexer import read_indexer
from snugllm.model.readers.mlp import read_moe, require_routing
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps
from snugllm.model.readers.rope import read_rope
from snugllm.model.readers.streams import read_clamped_silu, read_mixed, read_ratio
from snugllm.model.spec import Layer, ModelSpec, Sublayer
from snugllm.model.streams.mixed import MixedSpec

_CHOSEN = "compressed_sparse_attention"
_WHOLE = "heavily_compressed_attention"
_TYPES_BY_RATIO = {0: SLIDING, 4: _CHOSEN, 128: _WHOLE}
_WIDEST_HEAD = 512
_LONGEST_WINDOW = 4096
_LARGEST_GROUP = 512

_EXPERT_NAMES = MoeNames(
    router=("ffn.gate.weight",),
    correction=("ffn.gate.bias",),
    gate_up=("ffn.experts.gate_up_proj",),
    down=("ffn.experts.down_proj",),
    expert="ffn.experts.{}",
    gate_projection="w1",
    up_projection="w3",
    down_projection="w2",
)
_HASHED_NAMES = replace(_EXPERT_NAMES, correction=(), hash_table="ffn.gate.tid2eid")
_UNLISTED_PLAIN = r".*\.compressor\.w(kv|gate)$"  # The published config lists no exceptions.
_TRANSFORMERS_NAMES = (("model.embed_tokens.", "embed."), ("model.hc_head.hc_", "hc_head_"), ("model.", ""))
"""transformers leaves these starts of its own names in the checkpoints that it saves."""


def read(config: Config) -> ModelSpec:
    eps = read_eps(config)
    attentions = _read_attentions(config, eps)
    moe = _read_experts(config)
    hashed = replace(moe, names=_HASHED_NAMES)
    layers = [
        _layer(f"layers.{index}", attentions[kind], hashed if is_hashed else moe)
        for index, (kind, is_hashed) in enumerate(zip(_read_layer_types(config), _read_hashing(config), strict=True))
    ]
    stream = read_mixed(config, eps, final_norm="norm", final_mixer="hc_head")
    model = read_decoder(config, layers, stream, attentions[_WHOLE].rope, embedding="embed.weight", head="head.weight")
    has_mtp = config.get("num_nextn_predict_layers", int, 1) > 0
    return replace(
        model,
        quantisation=with_deepseeks_names(config, model.quantisation).ignoring(_UNLISTED_PLAIN),
        renamed=_TRANSFORMERS_NAMES,
        skipped=("mtp.",),
        mtp=_mtp(_layer("mtp.0", attentions[SLIDING], moe), stream) if has_mtp else None,
    )


def _layer(name: str, attention: CompressedSpec, moe: MoeSpec) -> Layer:
    return Layer(name, sublayers=(Sublayer(norm="attn_norm", block=attention), Sublayer(norm="ffn_norm", block=moe)))


def _mtp(layer: Layer, stream: MixedSpec) -> StreamMtpLayer:
    name = layer.name
    return StreamMtpLayer(
        prefix=f"{name}.",
        layer=layer,
        stream=replace(stream, final_norm=f"{name}.norm", final_mixer=f"{name}.hc_head"),
        norms=NormStyle(stream.eps),
        embedding_norm=f"{name}.enorm",
        hidden_norm=f"{name}.hnorm",
        embedding_projection=f"{name}.e_proj",
        hidden_projection=f"{name}.h_proj",
        hides_first_token=True,
    )


def _read_attentions(config: Config, eps: float) -> dict[str, CompressedSpec]:
    """Return the attention of each type of layer."""
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", 512, most=_WIDEST_HEAD)
    head_groups = config.count("o_groups", 8)
    if heads % head_groups:
        raise config.error(f"{heads} attention heads do not make {head_groups} equal o_groups")
    if config.count("num_key_value_heads", 1) != 1 or config.get("mlp_bias", bool, False):
        raise config.unsupported("several KV heads, or mlp_bias, in this family")
    window_rope, rope = _read_ropes(config, head_dim)
    sliding = CompressedSpec(
        "attn",
        heads=heads,
        head_dim=head_dim,
        query_rank=config.count("q_lora_rank", 1024),
        head_groups=head_groups,
        group_rank=config.count("o_lora_rank", 1024),
        window=config.count("sliding_window", 128, most=_LONGEST_WINDOW),
        rope=window_rope,
        eps=eps,
    )
    indexer = read_indexer(config, rope, heads=64, interleaved=True, eps=eps)
    rates = config.section("compress_rates")
    top_k = config.count("index_topk", 512, most=MOST_CHOSEN)
    return {
        SLIDING: sliding,
        _CHOSEN: replace(sliding, rope=rope, ratio=read_ratio(rates, _CHOSEN, 4), indexer=indexer, top_k=top_k),
        _WHOLE: replace(sliding, rope=rope, ratio=read_ratio(rates, _WHOLE, 128, most=_LARGEST_GROUP)),
    }


def _read_ropes(config: Config, head_dim: int) -> tuple[RopeSpec, RopeSpec]:
    """Return the rotary positions of the layers that have only a window, and those of the others.

    DeepSeek's config scales only the others, and transformers' has a section for each.
    """
    share = config.count("qk_rope_head_dim") / head_dim if config.only("qk_rope_head_dim") else 1 / 8
    share = config.positive("partial_rotary_factor", share)
    fields = config.get(config.spelling("rope_scaling", "rope_parameters"), dict[str, Any], {})
    main = {"rope_theta": config.positive("rope_theta", 10000.0)}
    compress = {"attention_factor": 1.0, **fields, "rope_theta": config.positive("compress_rope_theta", 160000.0)}

    def rope(section: Any) -> RopeSpec:
        own = {"rope_parameters": section, **config.only("max_position_embeddings")}
        return read_rope(Config(own, config.origin), head_dim, share=share)

    return rope(fields.get("main", main)), rope(fields.get("compress", compress))


def _read_layer_types(config: Config) -> list[str]:
    """DeepSeek's config lists each layer's ratio, and transformers' its type."""
    indices = layer_indices(config)
    ratios = config.get("compress_ratios", list[int], [4 if index % 2 and index > 2 else 128 for index in indices])
    if len(ratios) < len(indices):
        raise config.error(f"compress_ratios has {len(ratios)} entries, and there are {len(indices)} layers")
    kinds = read_layer_types(config, [_TYPES_BY_RATIO.get(ratio, f"with the ratio {ratio}") for ratio in ratios])
    require_layer_types(config, kinds, known=_TYPES_BY_RATIO.values())
    return kinds[: len(indices)]


def _read_hashing(config: Config) -> list[bool]:
    """Tell for each layer whether a table lists each token's experts."""
    indices = layer_indices(config)
    leading = config.get("num_hash_layers", int, 3)
    kinds = config.get("mlp_layer_types", list[str], ["hash_moe" if index < leading else "moe" for index in indices])
    if len(kinds) < len(indices) or not set(kinds) <= {"hash_moe", "moe"}:
        raise config.error(f"mlp_layer_types must say hash_moe or moe for each of the {len(indices)} layers")
    return [kinds[index] == "hash_moe" for index in indices]


def _read_experts(config: Config) -> MoeSpec:
    require_routing(config, scoring="sqrtsoftplus", methods=("noaux_tc",))
    if config.get("n_shared_experts", int, 1) != 1 or not config.get("norm_topk_prob", bool, True):
        raise config.unsupported("n_shared_experts other than 1, or norm_topk_prob false, in this family")
    activation = read_clamped_silu(config)
    moe = read_moe(config, _EXPERT_NAMES, width_field="moe_intermediate_size", renormalise=True)
    return replace(
        moe,
        router=replace(moe.router, scoring="sqrtsoftplus", scale=config.positive("routed_scaling_factor", 1.5)),
        activation=activation,
        shared=MlpSpec("ffn.shared_experts", moe.width, activation=activation, names=("w1", "w3", "w2")),
    )


READERS = {"deepseek_v4": read}
