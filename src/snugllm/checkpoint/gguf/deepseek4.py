"""DeepSeek-V4's tensors go back to DeepSeek's own names. Its experts are mostly in MXFP4, as they are published."""

from gguf import Keys

from snugllm.checkpoint.gguf import fields, sparse, streams
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import EMBEDDING, Conversion

HASH_TABLE = "ffn_gate_tid2eid.weight"
"""This tensor lists each token's experts, as integers."""

_SQRT_SOFTPLUS = 4  # among llama.cpp's gating functions

_COMPRESSOR_NAMES = {"kv": "wkv", "gate": "wgate", "ape.weight": "ape", "norm": "norm"}
_NAMES = {
    **streams.MIXER_NAMES,
    "attn_norm": "attn_norm",
    "attn_sinks.weight": "attn.attn_sink",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    **{f"attn_compressor_{name}": f"attn.compressor.{own}" for name, own in _COMPRESSOR_NAMES.items()},
    **{f"indexer_compressor_{name}": f"attn.indexer.compressor.{own}" for name, own in _COMPRESSOR_NAMES.items()},
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "ffn.gate",
    "exp_probs_b.bias": "ffn.gate.bias",
    HASH_TABLE: "ffn.gate.tid2eid",
    "ffn_gate_exps": "ffn.experts.{}.w1",
    "ffn_up_exps": "ffn.experts.{}.w3",
    "ffn_down_exps": "ffn.experts.{}.w2",
    "ffn_gate_shexp": "ffn.shared_experts.w1",
    "ffn_up_shexp": "ffn.shared_experts.w3",
    "ffn_down_shexp": "ffn.shared_experts.w2",
}
_FINAL_MIXER = {f"output_hc_{part}.weight": f"hc_head_{part}" for part in streams.MIXER_PARTS}
_OUTER_NAMES = {
    **_FINAL_MIXER,
    EMBEDDING: "embed.weight",
    "output_norm.weight": "norm.weight",
    "output.weight": "head.weight",
}


def deepseek_v4(metadata: Metadata) -> tuple[Fields, Conversion]:
    sparse.refuse_other_indexers(metadata)
    config = {
        "model_type": "deepseek_v4",
        **_attention(metadata),
        **sparse.indexer(metadata),
        **_experts(metadata),
        **streams.mixed(metadata),
    }
    conversion = Conversion(
        _NAMES,
        layers="layers",
        outer_names=_OUTER_NAMES,
        undo=_undo,
        mtp_names={"shared_head.norm": "mtp.0.norm", "": "mtp.0."},
        mtp_outer_names={name: f"mtp.0.{own}" for name, own in _FINAL_MIXER.items()},
    )
    return config, conversion


def _attention(metadata: Metadata) -> Fields:
    return {
        "num_key_value_heads": metadata.get(Keys.Attention.HEAD_COUNT_KV, int, 1),
        "head_dim": metadata.get(Keys.Attention.KEY_LENGTH, int),
        "qk_rope_head_dim": metadata.get(Keys.Rope.DIMENSION_COUNT, int),
        "q_lora_rank": metadata.get(Keys.Attention.Q_LORA_RANK, int),
        "o_groups": metadata.get("{arch}.attention.output_group_count", int),
        "o_lora_rank": metadata.get("{arch}.attention.output_lora_rank", int),
        "sliding_window": metadata.get(Keys.Attention.SLIDING_WINDOW, int),
        "compress_ratios": fields.by_layer(metadata, streams.COMPRESS_RATIOS, int),
        "compress_rope_theta": metadata.get("{arch}.attention.compress_rope_freq_base", float),
    }


def _experts(metadata: Metadata) -> Fields:
    fields.require_value(metadata, Keys.LLM.EXPERT_GATING_FUNC, _SQRT_SOFTPLUS, "other scores in this architecture")
    if metadata.get(Keys.LLM.EXPERT_GROUP_COUNT, int, 0) > 1:
        key = metadata.spelling(Keys.LLM.EXPERT_GROUP_COUNT)
        raise metadata.unsupported(f"groups of experts in this architecture ({key})")
    return {
        **fields.experts(metadata),
        "n_shared_experts": metadata.get(Keys.LLM.EXPERT_SHARED_COUNT, int),
        "routed_scaling_factor": metadata.get(Keys.LLM.EXPERT_WEIGHTS_SCALE, float) or 1.0,
        "norm_topk_prob": metadata.get(Keys.LLM.EXPERT_WEIGHTS_NORM, bool),
        "num_hash_layers": metadata.get("{arch}.hash_layer_count", int),
        "swiglu_limit": streams.swiglu_limit(metadata),
    }


def _undo(layer: LayerTensors) -> None:
    layer.tensors.pop("exp_probs_b_vl.bias", None)  # It routes only the tokens of images.
    layer.part_mtp_projection()
