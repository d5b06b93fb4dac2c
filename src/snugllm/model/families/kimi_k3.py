"""Kimi-K3 has the delta rule in most layers, and gated latent attention without positions in the others.

Its experts are latent, and its blocks attend over earlier residuals. K3.1 adds an indexer to its latent attention.
The vision tower stays on disk.
"""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.kernels.indexer.top_k import MOST_CHOSEN
from snugllm.model.blocks.indexer import IndexerSpec
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.latent_moe import LatentMoeSpec
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.model.blocks.sparse_attention import SparseSpec
from snugllm.model.families.deepseek import LATENT_EPS, read_layers
from snugllm.model.families.kimi_k25 import VISION
from snugllm.model.readers.attention import read_latent
from snugllm.model.readers.delta import read_kimi_delta
from snugllm.model.readers.indexer import MOST_INDEX_HEADS, WIDEST_INDEX_HEAD
from snugllm.model.readers.mlp import MOST_EXPERTS
from snugllm.model.readers.model import (
    layer_indices,
    read_decoder,
    read_eps,
    with_text_names,
)
from snugllm.model.spec import BlockSpec, ModelSpec
from snugllm.model.streams.attended import AttendedSpec
from snugllm.spec.activation import Activation
from snugllm.spec.routing import RouterSpec

_EXPERT_NAMES = MoeNames(
    router=("block_sparse_moe.gate.weight",),
    correction=("block_sparse_moe.gate.e_score_correction_bias",),
    gate_up=("block_sparse_moe.experts.gate_up_proj",),
    down=("block_sparse_moe.experts.down_proj",),
    expert="block_sparse_moe.experts.{}",
    gate_projection="w1",
    up_projection="w3",
    down_projection="w2",
)
_UNLISTED_PLAIN = r".*\.routed_expert_(down|up)_proj$"  # The published config does not list these among its exceptions.


def read(outer: Config) -> ModelSpec:
    config = outer.inner("text_config")
    eps = read_eps(config, 1e-5)
    latent = _read_latent(config)
    attentions = _read_attentions(config, latent, eps)
    activation = _read_activation(config)
    mlp = MlpSpec("mlp", width=config.count("intermediate_size"), activation=activation)
    moe = _read_experts(config, activation, eps)
    layers = read_layers(config, attentions, moe, dense_layers=0, mlp=mlp)
    stream = AttendedSpec(
        eps,
        period=config.count("attn_res_block_size"),
        mixes=("self_attention_res", "mlp_res"),
        final_mix="model.output_attn_res",
    )
    text = with_text_names(read_decoder(config, layers, stream, latent.rope), VISION)
    return replace(text, family="kimi_k3", quantisation=text.quantisation.ignoring(_UNLISTED_PLAIN))


def _read_attentions(config: Config, latent: LatentSpec, eps: float) -> list[BlockSpec]:
    """Return each layer's first block. The config's lists count layers from 1."""
    linear = config.section("linear_attn_config")
    if not linear.get("use_full_rank_gate", bool, False):
        raise linear.unsupported("linear attention with a gate of low rank")
    delta = read_kimi_delta(linear, eps)
    numbers = [index + 1 for index in layer_indices(config)]
    delta_layers = linear.get("kda_layers", list[int])
    others = {number for number in numbers if number not in delta_layers}

    def require_the_others(fields: Config, name: str) -> None:
        if fields.only(name) and set(fields.get(name, list[int])) & {0, *numbers} != others:
            raise fields.error(f"{name} must list the layers that kda_layers does not, counted from 1")

    require_the_others(linear, "full_attn_layers")
    attention: BlockSpec = latent
    if config.only("dsa_config"):
        fields = config.section("dsa_config")
        require_the_others(fields, fields.spelling("dsa_layers", "layers"))
        attention = _read_sparse(fields, latent, eps)
    return [attention if number in others else delta for number in numbers]


def _read_latent(config: Config) -> LatentSpec:
    if not config.get("mla_use_nope", bool, True):
        raise config.unsupported("rotary positions in this family")
    latent = read_latent(config, "self_attn", norm_eps=LATENT_EPS, rotates=False)
    return replace(latent, gated=config.get("mla_use_output_gate", bool, False))


def _read_sparse(fields: Config, latent: LatentSpec, eps: float) -> SparseSpec:
    """Read K3.1's indexer. The defaults are those of vLLM."""
    if fields.get("index_rope_dim", int, 0) != 0:
        raise fields.unsupported("rotary positions in this family's indexer")
    if fields.count("index_topk_freq", 1) != 1:
        raise fields.unsupported("layers that share an indexer in this family")
    norm = fields.get("index_k_norm_type", str, "rmsnorm")
    if norm not in ("rmsnorm", "layernorm"):
        raise fields.unsupported(f"{norm} as the norm of an indexer's keys")
    indexer = IndexerSpec(
        "indexer",
        heads=fields.count("index_num_heads", 16, most=MOST_INDEX_HEADS),
        head_dim=fields.count("index_head_dim", 64, most=WIDEST_INDEX_HEAD),
        rope=latent.rope,
        interleaved=False,
        eps=fields.positive("index_norm_eps", eps),
        layer_norm=norm == "layernorm",
    )
    return SparseSpec(latent, top_k=fields.count("index_topk", 2048, most=MOST_CHOSEN), indexer=indexer)


def _read_activation(config: Config) -> Activation:
    name = config.get("hidden_act", str, "situ")
    if name != "situ":
        raise config.unsupported(f"the activation {name} in this family")
    return Activation(
        "situ", limit=config.positive("activation_situ_beta"), up_limit=config.positive("activation_situ_linear_beta")
    )


def _read_experts(config: Config, activation: Activation, eps: float) -> LatentMoeSpec:
    scoring = config.get("moe_router_activation_func", str, "sigmoid")
    if scoring != "sigmoid":
        raise config.unsupported(f"routing on {scoring} scores in this family")
    if config.count("num_expert_group", 1) != 1:
        raise config.unsupported("groups of experts in this family")
    if not config.get("latent_moe_use_norm", bool, False):
        raise config.unsupported("latent experts without a norm")
    experts = config.count("num_experts", most=MOST_EXPERTS)
    width = config.count("moe_intermediate_size")
    router = RouterSpec(
        top_k=config.count("num_experts_per_token", most=experts),
        renormalise=config.get("moe_renormalize", bool, True),
        scoring="sigmoid",
        scale=config.positive("routed_scaling_factor", 1.0),
    )
    return LatentMoeSpec(
        experts=MoeSpec(
            experts=experts,
            width=width,
            router=router,
            names=_EXPERT_NAMES,
            activation=activation,
            latent_size=config.count("routed_expert_hidden_size"),
        ),
        shared=MlpSpec(
            "block_sparse_moe.shared_experts", width=width * config.count("num_shared_experts"), activation=activation
        ),
        down="block_sparse_moe.routed_expert_down_proj",
        norm="block_sparse_moe.routed_expert_norm",
        up="block_sparse_moe.routed_expert_up_proj",
        eps=eps,
    )


READERS = {"kimi_k3": read, "kimi_k31": read}
