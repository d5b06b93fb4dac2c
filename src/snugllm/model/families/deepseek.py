"""DeepSeek-V2 and V3, which Kimi-K2 repeats, have latent attention, shared experts and leading dense layers."""

from collections.abc import Sequence
from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.model.drafters.chain import ChainLayer
from snugllm.model.drafters.mtp import MtpLayer
from snugllm.model.drafters.parts import NormStyle
from snugllm.model.readers.attention import (
    read_latent,
)
from snugllm.model.readers.mlp import read_mlp, read_moe, require_routing
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import BlockSpec, Layer, ModelSpec
from snugllm.model.streams.mixed import MixedSpec
from snugllm.model.streams.pre_norm import PreNormSpec
from snugllm.spec.routing import RouterSpec

# modeling_deepseek.py, which DeepSeek and Kimi publish with their weights, leaves q_a_layernorm and kv_a_layernorm at
# this default, even where rms_norm_eps is 1e-5, as in Kimi-K2.5.
LATENT_EPS = 1e-6


def read_v2(config: Config) -> ModelSpec:
    require_routing(config, scoring="softmax", methods=("greedy", "group_limited_greedy"))
    # transformers does not renormalise here whatever norm_topk_prob says, and no published model sets it.
    moe = _read_experts(config, renormalise=False, shared=2)
    router = replace(moe.router, scale=config.positive("routed_scaling_factor", 1.0))
    if config.get("topk_method", str, "greedy") == "group_limited_greedy":
        router = _with_groups(config, router, moe.experts, groups=1, top_groups=1)
    attention = read_latent(config, "self_attn", norm_eps=LATENT_EPS)
    layers = read_layers(config, attention, replace(moe, router=router), dense_layers=0)
    return read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope)


def read_v3(config: Config) -> ModelSpec:
    attention = read_latent(config, "self_attn", norm_eps=LATENT_EPS)
    moe = read_sigmoid_experts(config, scale=2.5, groups=8, top_groups=4)
    layers = read_layers(config, attention, moe, dense_layers=3)
    return with_mtp(config, read_decoder(config, layers, PreNormSpec(read_eps(config)), attention.rope))


def with_mtp(
    config: Config, model: ModelSpec, *, passes_on_norm: bool = True, attention: BlockSpec | None = None
) -> ModelSpec:
    """Add the layer for multi-token prediction that follows the model's own, if the config counts any.

    Unless it is given an `attention`, it has the first layer's, which has an indexer if any has.
    """
    if config.get("num_nextn_predict_layers", int, 0) < 1:
        return model
    assert isinstance(model.stream, PreNormSpec | MixedSpec)
    name = f"model.layers.{len(model.layers)}"
    layer = ChainLayer(
        name=name,
        attention=attention or model.layers[0].sublayers[0].block,
        mlp=model.moe or model.layers[-1].sublayers[1].block,
        norms=NormStyle(model.stream.eps),
        final_norm=f"{name}.shared_head.norm",
        passes_on_norm=passes_on_norm,
        chooses_once=config.get("index_share_for_mtp_iteration", bool, False),
    )
    mtp = MtpLayer(
        prefix=f"{name}.",
        layer=layer,
        embedding_norm=f"{name}.enorm",
        hidden_norm=f"{name}.hnorm",
        projection=f"{name}.eh_proj",
        hides_first_token=True,
    )
    return replace(model, mtp=mtp)


def read_layers(
    config: Config,
    attention: BlockSpec | Sequence[BlockSpec],
    moe: BlockSpec,
    *,
    dense_layers: int,
    mlp: MlpSpec | None = None,
) -> list[Layer]:
    """Return the layers, given the attention of all or of each.

    The first `dense_layers` have no experts, unless the config says otherwise.
    """
    kinds = config.get("mlp_layer_types", list[str], [])
    dense_layers = config.get("first_k_dense_replace", int, dense_layers)
    sparse_step = config.count("moe_layer_freq", 1)

    def feed_forward(index: int) -> BlockSpec:
        is_sparse = index >= dense_layers and index % sparse_step == 0
        if index < len(kinds):
            is_sparse = kinds[index] == "sparse"
        return moe if is_sparse else mlp or read_mlp(config, "mlp", bias=config.get("mlp_bias", bool, False))

    def layer(index: int) -> Layer:
        own = attention if isinstance(attention, BlockSpec) else attention[index]
        return usual_layer(index, own, feed_forward(index))

    return [layer(index) for index in layer_indices(config)]


def read_sigmoid_experts(config: Config, *, scale: float, groups: int = 1, top_groups: int = 1) -> MoeSpec:
    """Read V3's experts, with a family's defaults for their routing."""
    require_routing(config, scoring="sigmoid", methods=("noaux_tc",))
    moe = _read_experts(config, renormalise=config.get("norm_topk_prob", bool, True), shared=1)
    router = replace(moe.router, scoring="sigmoid", scale=config.positive("routed_scaling_factor", scale))
    return replace(moe, router=_with_groups(config, router, moe.experts, groups=groups, top_groups=top_groups))


def _read_experts(config: Config, *, renormalise: bool, shared: int) -> MoeSpec:
    moe = read_moe(config, MoeNames(), width_field="moe_intermediate_size", renormalise=renormalise)
    if config.get("n_shared_experts", int, shared) == 0:
        return moe
    shared_experts = MlpSpec(
        "mlp.shared_experts",
        width=moe.width * config.count("n_shared_experts", shared),
        bias=config.get("mlp_bias", bool, False),
        activation=moe.activation,
    )
    return replace(moe, shared=shared_experts)


def _with_groups(config: Config, router: RouterSpec, experts: int, *, groups: int, top_groups: int) -> RouterSpec:
    """Return the router with the config's groups, or else with these."""
    ranking = 1 if router.is_softmax else 2  # A group is ranked by this many of its experts.
    groups = config.count("n_group", groups, most=max(1, experts // ranking))
    top_groups = config.count("topk_group", min(top_groups, groups), most=groups)
    if experts % groups:
        raise config.error(f"{experts} experts do not make {groups} equal groups")
    if router.top_k > experts // groups * top_groups:
        raise config.error(f"{top_groups} of {groups} groups hold fewer than num_experts_per_tok experts")
    return replace(router, groups=groups, top_groups=top_groups)


READERS = {"deepseek_v2": read_v2, "deepseek_v3": read_v3, "kimi_k2": read_v3}
