"""MiniMax-M2 to M2.7 normalise queries and keys across their heads, and choose experts by sigmoids."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.attention import QkNorm
from snugllm.model.blocks.moe import MoeNames
from snugllm.model.readers.attention import (
    read_attention,
)
from snugllm.model.readers.mlp import read_moe, require_routing
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec

NAMES = MoeNames(
    router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    correction=("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
    expert="block_sparse_moe.experts.{}",
    gate_projection="w1",
    up_projection="w3",
    down_projection="w2",
)

# Published configs state these, and transformers supposes them. With another value, the model would be a different one.
_SUPPOSED = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "shared_intermediate_size": 0}


def read(config: Config) -> ModelSpec:
    _refuse_variants(config)
    eps = read_eps(config)
    head_dim = config.count("head_dim", 128)
    attention = read_attention(
        config,
        "self_attn",
        head_dim=head_dim,
        qk_norm=QkNorm("all heads", eps),
        theta=5e6,
        rotary_share=config.count("rotary_dim", head_dim) / head_dim,
    )
    moe = read_moe(config, NAMES, width_field="intermediate_size", renormalise=True)
    moe = replace(moe, router=replace(moe.router, scoring="sigmoid"))
    layers = [usual_layer(index, attention, moe) for index in layer_indices(config)]
    return read_decoder(config, layers, PreNormSpec(eps), attention.rope)


def _refuse_variants(config: Config) -> None:
    require_routing(config, scoring="sigmoid", methods=("noaux_tc",))
    for name, value in config.only(*_SUPPOSED).items():
        if value != _SUPPOSED[name]:
            raise config.unsupported(f"MiniMax-M2 with {name} set to {value}")
    if set(config.get("attn_type_list", list[int], [])) - {1}:
        raise config.unsupported("lightning attention, in attn_type_list")


READERS = {"minimax_m2": read}
