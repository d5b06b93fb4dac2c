"""DeepSeek-V2 and V3, which Kimi-K2 repeats: latent attention, shared experts and leading dense layers."""

from collections.abc import Callable
from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.readers.fields import read_decoder, read_moe
from snugllm.model.readers.rope import read_rope
from snugllm.spec.model import LatentSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, Yarn


def read_v2(config: Config) -> ModelSpec:
    method = config.get("topk_method", str, "greedy")
    _require_routing(config, "softmax", "greedy", "group_limited_greedy")
    # transformers does not renormalise here whatever norm_topk_prob says, and no published model sets it.
    moe = read_moe(config, "moe_intermediate_size", renormalise=False)
    router = _with_groups(config, moe, (1, 1), least=1) if method == "group_limited_greedy" else moe.router
    moe = replace(moe, router=replace(router, scale=config.positive("routed_scaling_factor", 1.0)))
    return read_decoder(config, read_latent(config), _blocks(config, moe, shared=2, dense=0))


def read_v3(config: Config) -> ModelSpec:
    return read_decoder(config, read_latent(config), read_sigmoid_blocks(config, scale=2.5, dense=3, groups=(8, 4)))


def read_latent(config: Config) -> LatentSpec:
    nope, rope = config.count("qk_nope_head_dim"), read_rope(config, config.count("qk_rope_head_dim"))
    if rope.width != config.count("qk_rope_head_dim"):
        raise config.unsupported("partial rotary embeddings in latent attention")
    return LatentSpec(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.only("q_lora_rank") else None,
        rank=config.count("kv_lora_rank"),
        nope_dim=nope,
        value_dim=config.count("v_head_dim"),
        scale=(nope + rope.width) ** -0.5 * (rope.scaling.score_gain if isinstance(rope.scaling, Yarn) else 1),
        rope=rope,
        interleaved=config.get("rope_interleave", bool, True),
        bias=config.get("attention_bias", bool, False),
    )


def read_sigmoid_blocks(
    config: Config, *, scale: float, dense: int, groups: tuple[int, int] = (1, 1)
) -> Callable[[int], MlpSpec | MoeSpec]:
    """V3's feed-forward blocks by layer, with a family's default routing scale, dense layers and groups."""
    _require_routing(config, "sigmoid", "noaux_tc")
    moe = read_moe(config, "moe_intermediate_size", renormalise=config.get("norm_topk_prob", bool, True))
    router = _with_groups(config, moe, groups, least=2)
    router = replace(router, sigmoid=True, scale=config.positive("routed_scaling_factor", scale))
    return _blocks(config, replace(moe, router=router), shared=1, dense=dense)


def _require_routing(config: Config, scoring: str, *methods: str) -> None:
    asked = config.get("scoring_func", str, scoring), config.get("topk_method", str, methods[0])
    if asked[0] != scoring or asked[1] not in methods:
        raise config.unsupported(f"{asked[1]} routing on {asked[0]} scores in this family")


def _with_groups(config: Config, moe: MoeSpec, default: tuple[int, int], *, least: int) -> RouterSpec:
    """A group is ranked by its `least` best experts."""
    groups = config.count("n_group", default[0], most=max(1, moe.experts // least))
    top_groups = config.count("topk_group", min(default[1], groups), most=groups)
    if moe.experts % groups:
        raise config.error(f"{moe.experts} experts do not make {groups} equal groups")
    if moe.router.top_k > moe.experts // groups * top_groups:
        raise config.error(f"{top_groups} of {groups} groups hold fewer than num_experts_per_tok experts")
    return replace(moe.router, groups=groups, top_groups=top_groups)


def _blocks(config: Config, moe: MoeSpec, *, shared: int, dense: int) -> Callable[[int], MlpSpec | MoeSpec]:
    bias = config.get("mlp_bias", bool, False)
    if config.get("n_shared_experts", int, shared):
        moe = replace(moe, shared=MlpSpec(moe.width * config.count("n_shared_experts", shared), bias))
    kinds = config.get("mlp_layer_types", list[str], [])
    leading, step = config.get("first_k_dense_replace", int, dense), config.count("moe_layer_freq", 1)

    def block(layer: int) -> MlpSpec | MoeSpec:
        sparse = kinds[layer] == "sparse" if layer < len(kinds) else layer >= leading and layer % step == 0
        return moe if sparse else MlpSpec(config.count("intermediate_size"), bias)

    return block
