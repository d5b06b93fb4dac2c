"""Kimi-K3 and K3.1 have layers of the delta rule, latent experts, and blocks that attend over earlier residuals."""

from dataclasses import replace

import numpy as np
from gguf import Keys

from snugllm.checkpoint.gguf import fields, sparse
from snugllm.checkpoint.gguf.delta_net import log_rates
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.rearranged import Recomputed
from snugllm.checkpoint.gguf.tensors import Conversion
from snugllm.checkpoint.stored import StoredTensor

_GATE_LOWER_BOUND = "{arch}.kda.gate_lower_bound"
_RESIDUAL_PERIOD = "{arch}.attn_res.block_size"
_GATE_LIMIT = "{arch}.activation.situ_beta"
_UP_LIMIT = "{arch}.activation.situ_linear_beta"
_LATENT_SIZE = "{arch}.expert_latent_length"

# To llama.cpp, a value that is not above 0 turns each of these off.
_REQUIRED = {
    _RESIDUAL_PERIOD: "plain residuals",
    _UP_LIMIT: "SiTU without a limit on its linear half",
    _LATENT_SIZE: "experts that are not latent",
}

DELTA_RULE_NAMES = {
    "ssm_conv1d_q": "self_attn.q_conv1d",
    "ssm_conv1d_k": "self_attn.k_conv1d",
    "ssm_conv1d_v": "self_attn.v_conv1d",
    "ssm_f_a": "self_attn.f_a_proj",
    "ssm_f_b": "self_attn.f_b_proj",
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}
_NAMES = {
    **DELTA_RULE_NAMES,
    **sparse.INDEXER_NAMES,
    "attn_res_score": "self_attention_res_proj",
    "ffn_res_score": "mlp_res_proj",
    "attn_gate": "self_attn.g_proj",
    "ffn_gate_inp": "block_sparse_moe.gate",
    "exp_probs_b.bias": "block_sparse_moe.gate.e_score_correction_bias",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_gate_shexp": "block_sparse_moe.shared_experts.gate_proj",
    "ffn_up_shexp": "block_sparse_moe.shared_experts.up_proj",
    "ffn_down_shexp": "block_sparse_moe.shared_experts.down_proj",
    "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
    "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
    "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
}
_OUTER_NAMES = {"output_res_score.weight": "model.output_attn_res_proj.weight"}


def kimi_k3(metadata: Metadata) -> tuple[Fields, Conversion]:
    for key, feature in _REQUIRED.items():
        if metadata.get(key, float, 0.0) <= 0:
            raise metadata.unsupported(f"{feature} in this architecture ({metadata.spelling(key)})")
    config = {
        "model_type": "kimi_k3",
        "text_config": {},  # It inherits all the other fields.
        **fields.latent_attention(metadata),
        "mla_use_output_gate": metadata.has_tensor("attn_gate.weight"),
        "linear_attn_config": delta_rule(metadata),
        **_experts(metadata),
        "attn_res_block_size": metadata.get(_RESIDUAL_PERIOD, int),
        "activation_situ_beta": metadata.get(_GATE_LIMIT, float),
        "activation_situ_linear_beta": metadata.get(_UP_LIMIT, float),
    }
    return config, Conversion(_NAMES, outer_names=_OUTER_NAMES, undo=_undo, finish=_unfold_scores)


def kimi_k31(metadata: Metadata) -> tuple[Fields, Conversion]:
    config, conversion = kimi_k3(metadata)
    return {**config, "dsa_config": _indexer(metadata)}, conversion


def has_latent_attention(metadata: Metadata) -> list[bool]:
    """A layer of the delta rule is marked by having no KV heads."""
    return fields.layer_marks(metadata, Keys.Attention.HEAD_COUNT_KV)


def delta_rule(metadata: Metadata) -> Fields:
    """Return the config's section on the delta rule, which counts layers from 1."""
    layers = enumerate(has_latent_attention(metadata), start=1)
    return {
        "kda_layers": [number for number, is_latent in layers if not is_latent],
        "num_heads": metadata.get(Keys.Attention.HEAD_COUNT, int),
        "head_dim": metadata.get(Keys.KDA.HEAD_DIM, int),
        "short_conv_kernel_size": metadata.get(Keys.SSM.CONV_KERNEL, int),
        "use_full_rank_gate": not metadata.has_tensor("ssm_g_a.weight"),
        **metadata.fields(gate_lower_bound=_GATE_LOWER_BOUND),
    }


def _experts(metadata: Metadata) -> Fields:
    return {
        "num_experts": metadata.get(Keys.LLM.EXPERT_COUNT, int),
        "num_experts_per_token": metadata.get(Keys.LLM.EXPERT_USED_COUNT, int),
        "num_expert_group": metadata.get(Keys.LLM.EXPERT_GROUP_COUNT, int, 0) or 1,
        "num_shared_experts": metadata.get(Keys.LLM.EXPERT_SHARED_COUNT, int),
        "moe_intermediate_size": metadata.get(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, int),
        "moe_router_activation_func": fields.scoring(metadata, default="sigmoid"),
        "moe_renormalize": metadata.get(Keys.LLM.EXPERT_WEIGHTS_NORM, bool, False),
        "routed_scaling_factor": metadata.get(Keys.LLM.EXPERT_WEIGHTS_SCALE, float, 0.0) or 1.0,
        "routed_expert_hidden_size": metadata.get(_LATENT_SIZE, int),
        "latent_moe_use_norm": metadata.has_tensor("ffn_routed_norm.weight"),
        "first_k_dense_replace": metadata.get(Keys.LLM.LEADING_DENSE_BLOCK_COUNT, int, 0),
    }


def _indexer(metadata: Metadata) -> Fields:
    """Return the config's section on the indexer, which counts layers from 1."""
    sparse.refuse_other_indexers(metadata, sparse.INDEXER_TYPES)
    layers = [number for number, is_latent in enumerate(has_latent_attention(metadata), start=1) if is_latent]
    if sparse.INDEXER_TYPES in metadata:
        has_indexer = fields.layer_marks(metadata, sparse.INDEXER_TYPES)
        if not all(has_indexer[number - 1] for number in layers):
            key = metadata.spelling(sparse.INDEXER_TYPES)
            raise metadata.unsupported(f"layers that share an indexer in this architecture ({key})")
    return {
        "dsa_layers": layers,
        "index_num_heads": metadata.get(Keys.Attention.Indexer.HEAD_COUNT, int),
        "index_head_dim": metadata.get(Keys.Attention.Indexer.KEY_LENGTH, int),
        "index_topk": metadata.get(Keys.Attention.Indexer.TOP_K, int),
        "index_k_norm_type": "layernorm" if metadata.has_tensor("indexer.k_norm.bias") else "rmsnorm",
        "index_norm_eps": metadata.get(Keys.Attention.LAYERNORM_EPS, float, 1e-5),
    }


def _undo(layer: LayerTensors) -> None:
    sizes = layer.config.section("linear_attn_config")
    restore_delta_rule(layer, channels=sizes.count("num_heads") * sizes.count("head_dim"))


def restore_delta_rule(layer: LayerTensors, channels: int) -> None:
    tensors = layer.tensors
    layer.part_qkv(queries=channels, keys=channels)
    layer.part("ssm_g", attn_gate=channels)  # A checkpoint has one name for the gates of both kinds of layer.
    if "ssm_a" in tensors:
        tensors["ssm_a"] = Recomputed.of(tensors["ssm_a"], log_rates)
    for name in tensors.keys() & {f"ssm_conv1d_{side}.weight" for side in "qkv"}:
        taps = tensors[name]
        if len(taps.shape) == 4 and taps.shape[0] == 1:  # The converter adds this, and llama-quantize drops it.
            tensors[name] = replace(taps, shape=taps.shape[1:])


def _unfold_scores(tensors: dict[str, StoredTensor]) -> None:
    """The file has only the product of a residual's norm and projection. It serves as the projection, after ones."""
    for name in [name for name in tensors if name.endswith("_res_proj.weight")]:
        product = tensors[name]
        tensors[name] = replace(product, shape=(1, *product.shape))
        tensors[name.removesuffix("proj.weight") + "norm.weight"] = Recomputed.of(product, np.ones_like)
