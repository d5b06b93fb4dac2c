"""Qwen3-Next has Gated DeltaNet in most layers, and gated attention in the others. So have Qwen3.5 to 3.8."""

from collections.abc import Callable
from dataclasses import replace

from snugllm.checkpoint.config import FULL, LINEAR, Config
from snugllm.model.blocks.attention import AttentionSpec, QkNorm
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.model.drafters.chain import ChainLayer
from snugllm.model.drafters.mtp import MtpLayer
from snugllm.model.drafters.parts import NormStyle
from snugllm.model.readers.attention import read_attention, read_layer_types
from snugllm.model.readers.delta import read_delta_net
from snugllm.model.readers.mlp import read_feed_forward, read_moe, require_routing
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import BlockSpec, ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec


def read(config: Config) -> ModelSpec:
    moe = read_experts(config, renormalise=config.get("norm_topk_prob", bool, True))
    feed_forward = read_feed_forward(config, moe)

    # GGUF files have the projections apart, as Qwen3.5 has.
    return read_hybrid(config, feed_forward, by_key_head=not config.get("parted_projections", bool, False))


def read_hybrid(config: Config, feed_forward: Callable[[int], BlockSpec], *, by_key_head: bool) -> ModelSpec:
    """Read a model of these layers, given the second block of each."""
    eps = read_eps(config)
    attention = read_gated_attention(config, other_layer_types=(LINEAR,))
    mixers = {FULL: attention, LINEAR: read_delta_net(config, by_key_head=by_key_head)}
    kinds = read_hybrid_types(config)
    layers = [usual_layer(index, mixers[kind], feed_forward(index)) for index, kind in enumerate(kinds)]
    model = read_decoder(config, layers, PreNormSpec(eps, zero_centred=True), attention.rope)
    # Qwen3-Next's config does not count the layer that its checkpoint has.
    has_mtp = config.get(config.spelling("mtp_num_hidden_layers", "num_nextn_predict_layers"), int, 1) > 0
    mtp = _mtp(mixers[FULL], feed_forward(len(layers)), eps) if has_mtp else None
    return replace(model, skipped=(*model.skipped, "mtp."), mtp=mtp)


def read_gated_attention(config: Config, *, other_layer_types: tuple[str, ...]) -> AttentionSpec:
    if not config.get("attn_output_gate", bool, True):
        raise config.unsupported("attention without an output gate in this family")
    qk_norm = QkNorm("head", read_eps(config), zero_centred=True)
    attention = read_attention(
        config, "self_attn", head_dim=256, qk_norm=qk_norm, rotary_share=0.25, other_layer_types=other_layer_types
    )
    return replace(attention, gated=True)


def _mtp(attention: BlockSpec, mlp: BlockSpec, eps: float) -> MtpLayer:
    norms = NormStyle(eps, zero_centred=True)
    return MtpLayer(
        prefix="mtp.",
        layer=ChainLayer("mtp.layers.0", attention, mlp, norms, final_norm="mtp.norm", passes_on_norm=True),
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
    )


def read_experts(config: Config, *, renormalise: bool) -> MoeSpec:
    """Read routed experts, beside a shared one that has a gate."""
    require_routing(config, "softmax", ("greedy",))
    moe = read_moe(config, MoeNames(), width_field="moe_intermediate_size", renormalise=renormalise)
    shared = MlpSpec("mlp.shared_expert", width=config.count("shared_expert_intermediate_size"))
    return replace(moe, shared=shared, shared_gate="mlp.shared_expert_gate.weight")


def read_hybrid_types(config: Config) -> list[str]:
    indices = layer_indices(config)
    interval = config.count("full_attention_interval", 4)
    usual = [LINEAR if (index + 1) % interval else FULL for index in indices]
    return read_layer_types(config, usual)[: len(indices)]


READERS = {"qwen3_next": read}
