"""GGUF files as llama.cpp's converter lays them out, written with the gguf package's writer and its map of names."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, TokenType
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support import gguf_hybrids, gguf_kimi, gguf_streams

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "glm4_moe": MODEL_ARCH.GLM4_MOE,
    "glm4_moe_lite": MODEL_ARCH.DEEPSEEK2,
    "deepseek_v2": MODEL_ARCH.DEEPSEEK2,
    "deepseek_v3": MODEL_ARCH.DEEPSEEK2,
    "minimax_m2": MODEL_ARCH.MINIMAXM2,
    "qwen3_next": MODEL_ARCH.QWEN3NEXT,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": MODEL_ARCH.QWEN35MOE,
    "gpt_oss": MODEL_ARCH.GPT_OSS,
    "gemma4_text": MODEL_ARCH.GEMMA4,
    "glm_moe_dsa": MODEL_ARCH.GLM_DSA,
    "deepseek_v32": MODEL_ARCH.GLM_DSA,
    "kimi_k3": MODEL_ARCH.KIMI_LINEAR,
    "kimi_k31": MODEL_ARCH.KIMI_LINEAR,
    "deepseek_v4": MODEL_ARCH.DEEPSEEK2,
    "glm5_next_text": MODEL_ARCH.KIMI_LINEAR,
    "qwen4_exp_text": MODEL_ARCH.QWEN35MOE,
}
# The gguf package lacks these, so their tensors are named by the map of a relative.
_NEWER_ARCHITECTURES = {
    "deepseek_v32": "deepseek32",
    "kimi_k3": "kimi-k3",
    "kimi_k31": "kimi-k31",
    "deepseek_v4": "deepseek4",
    "glm5_next_text": "glm5-next",
    "qwen4_exp_text": "qwen4exp",
}

# These give the writer's method for each field of a config, and then for each of its rotary section.
_FIELDS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "rms_norm_eps": "layer_norm_rms_eps",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "sliding_window",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "index_n_heads": "indexer_head_count",
    "index_head_dim": "indexer_key_length",
    "index_topk": "indexer_top_k",
}
_ROTARY_FIELDS = {
    "factor": "rope_scaling_factor",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
    "beta_fast": "rope_scaling_yarn_beta_fast",
}
_NEXTN = {
    "fc|eh_proj": "eh_proj",
    "pre_fc_norm_embedding|enorm": "enorm",
    "pre_fc_norm_hidden|hnorm": "hnorm",
    "norm|shared_head.norm": "shared_head_norm",
    "shared_head.head": "shared_head_head",
    "embed_tokens": "embed_tokens",
}


def save_gguf(folder, path, *, type_of=None, fused=False, whole_expansion=False, part_tensors=0, edit=None):
    """Convert a float32 checkpoint, with its tokeniser if it has one, and return the file or its first part.

    `type_of` gives a matrix's type from GGUF's name for it. The folder's weights are then rounded to be the file's.
    `edit` may change the writer and the tensors before they are written.
    """
    config = _read_config(folder)
    writer = start(config, path, whole_expansion=whole_expansion, part_tensors=part_tensors)
    if (folder / "tokenizer.json").exists():
        add_tokeniser(writer, folder, "gpt-2", config.vocab_size)
    elif config.model_type == "glm4_moe_lite":
        writer.add_tokenizer_pre("glm4")

    weights = load_file(folder / "model.safetensors")
    if gguf_streams.has_streams(config):
        gguf_streams.add_config(writer, config, weights)
    numbered = {_numbered(name, config.num_hidden_layers): tensor for name, tensor in weights.items()}
    if any(name.endswith(".enorm.weight") for name in numbered):
        writer.add_block_count(config.num_hidden_layers + 1)
        writer.add_nextn_predict_layers(1)
    tensors = _convert(numbered, config, fused, whole_expansion)
    if gguf_hybrids.has_delta_rule(config):
        gguf_hybrids.recompute(tensors)
    if ARCHITECTURES[config.model_type] == MODEL_ARCH.KIMI_LINEAR:
        gguf_kimi.recompute(tensors, config)
    if edit:
        edit(writer, tensors)
    rounded = {}
    for name, tensor in tensors.items():
        if tensor.dtype.kind == "i":
            writer.add_tensor(name, tensor.astype(np.int32))
            continue
        is_quantised = type_of and tensor.ndim > 1 and not re.search("gate_inp|conv1d|bias", name)
        kind = GGMLQuantizationType[type_of(name) if is_quantised else "F32"]
        blocks = gguf.quantize(np.ascontiguousarray(tensor), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        rounded[name] = gguf.dequantize(blocks, kind)
    if type_of:
        put_back(folder, rounded, fused=fused, whole_expansion=whole_expansion)
    return finish(writer)


def _numbered(name, layer):
    """Give a tensor of multi-token prediction DeepSeek's name or, outside the layer's blocks, GGUF's own."""
    name = name.replace("mtp.layers.0.", f"model.layers.{layer}.").replace("model.language_model.", "model.")
    for spellings, own in _NEXTN.items():
        if re.fullmatch(rf"(mtp|model\.layers\.{layer})\.({spellings})\.weight", name):
            return f"blk.{layer}.nextn.{own}.weight"
    return name


def start(config, path, *, whole_expansion=False, part_tensors=0):
    """Return a writer that has the config's metadata."""
    family = config.model_type
    architecture = _NEWER_ARCHITECTURES.get(family, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_tensors)
    _add_config(writer, config, whole_expansion)
    return writer


def finish(writer):
    first = writer.format_shard_names(writer.path)[0]
    first.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def add_tokeniser(writer, folder, splitting, size=0):
    """Add a tokeniser that merges bytes, padded to `size` tokens."""
    tokeniser = AutoTokenizer.from_pretrained(folder)
    tokens = tokeniser.convert_ids_to_tokens(range(len(tokeniser)))
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (size - len(tokens))
    for index, token in tokeniser.added_tokens_decoder.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), size)])
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_eos_token_id(tokeniser.eos_token_id)


def _read_config(folder):
    fields = json.loads((folder / "config.json").read_bytes())
    if fields["model_type"] in ("kimi_k3", "kimi_k31"):
        return gguf_kimi.TextConfig(fields["text_config"])
    return AutoConfig.from_pretrained(folder).get_text_config()


def _add_config(writer, config, whole_expansion):
    rope = _rope(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_rope_freq_base(rope["rope_theta"])
    is_yarn = rope["rope_type"] == "yarn"
    for values, methods in ((config.to_dict(), _FIELDS), (rope if is_yarn else {}, _ROTARY_FIELDS)):
        for field, method in methods.items():
            if values.get(field) is not None:
                getattr(writer, f"add_{method}")(values[field])
    if is_yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope.get("mscale_all_dim", 0))
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])

    if config.model_type == "gemma4_text":
        gguf_hybrids.add_gemma(writer, config)
        return
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if gguf_hybrids.has_delta_rule(config):
        gguf_hybrids.add_delta_rule(writer, config)
    if isinstance(config, gguf_kimi.TextConfig):
        gguf_kimi.add_config(writer, config)
    if config.model_type == "glm_moe_dsa":
        writer.add_array("glm-dsa.attention.indexer.types", [kind == "full" for kind in config.indexer_types])
    if not hasattr(config, "kv_lora_rank"):
        writer.add_key_length(_head_dim(config))
        writer.add_rope_dimension_count(int(_head_dim(config) * rope.get("partial_rotary_factor", 1)))
        return
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    if whole_expansion:
        writer.add_key_length(config.qk_nope_head_dim + config.qk_rope_head_dim)
        writer.add_value_length(config.v_head_dim)
    else:
        writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
        writer.add_value_length(config.kv_lora_rank)
        writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
        writer.add_value_length_mla(config.v_head_dim)


def _rope(config):
    """Of several sections, the file has the one that may be scaled."""
    sections = getattr(config, "rope_parameters", None) or {"rope_type": "default", "rope_theta": 10000.0}
    return sections.get("full_attention") or sections.get("compress") or sections


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _convert(weights, config, fused, whole_expansion):
    """Return the tensors under GGUF's names. This only moves numbers about."""
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers + 1)
    moved = {}
    stacks = defaultdict(dict)
    for name, tensor in _rearrange(weights, config):
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        if architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE_MOE) and re.search(r"\.[qk]_proj\.", name):
            halves = tensor.reshape(-1, 2, _head_dim(config) // 2, *tensor.shape[1:])
            moved[name] = halves.swapaxes(1, 2).reshape(tensor.shape)
        elif expert := re.fullmatch(r"model\.(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            projection = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(expert[3], expert[3])
            stacks[f"model.{expert[1]}.mlp.experts.{projection}.weight"][int(expert[2])] = tensor
        elif name.endswith("input_linear.weight"):
            for projection, half in zip(("gate_proj", "up_proj"), np.split(tensor, 2, axis=1), strict=True):
                moved[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{projection}")] = half
        elif "kv_b_proj" in name and not whole_expansion:
            heads = tensor.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            moved[name.replace("kv_b", "k_b")] = heads[:, : config.qk_nope_head_dim].swapaxes(1, 2)
            moved[name.replace("kv_b", "v_b")] = heads[:, config.qk_nope_head_dim :]
        else:
            moved[name] = tensor
    moved |= {name: np.stack([experts[index] for index in sorted(experts)]) for name, experts in stacks.items()}
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")) or name: tensor for name, tensor in moved.items()
    }
    if fused:
        _fuse(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], axis=0)
        _fuse(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], axis=1)
        _fuse(tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"], axis=0)
        _fuse(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], axis=0)
        for gates in ("hc_attn", "hc_ffn"):
            _fuse(tensors, f"{gates}_down_inject", [f"{gates}_down", f"{gates}_inject"], axis=0)
    if _rope(config)["rope_type"] == "proportional":
        tensors["rope_freqs.weight"] = gguf_hybrids.proportional_divisors(config)
    if _rope(config)["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    return tensors


def _rearrange(weights, config):
    if gguf_streams.has_streams(config):
        return gguf_streams.rearrange(weights, config)
    if isinstance(config, gguf_kimi.TextConfig):
        return gguf_kimi.rearrange(weights, config)
    return gguf_hybrids.rearrange(weights, config)


def _fuse(tensors, whole, modules, axis):
    for name in [name for name in tensors if f".{modules[0]}." in name]:
        pieces = [name.replace(modules[0], module) for module in modules]
        if all(piece in tensors for piece in pieces):
            tensors[name.replace(modules[0], whole)] = np.concatenate([tensors.pop(each) for each in pieces], axis)


def put_back(folder, rounded, *, fused=False, whole_expansion=False):
    """Give a checkpoint the rounded matrices of its GGUF file. Converting each weight's index shows where it went."""
    config = _read_config(folder)
    stored = load_file(folder / "model.safetensors")
    weights = {name: tensor for name, tensor in stored.items() if tensor.dtype.kind == "f"}
    ends = np.cumsum([tensor.size for tensor in weights.values()])

    def as_weights(flat):
        pieces = zip(weights.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: piece.reshape(tensor.shape) for (name, tensor), piece in pieces}

    flat = np.concatenate([tensor.ravel() for tensor in weights.values()])
    indices = as_weights(np.arange(ends[-1]))
    numbered = {_numbered(name, config.num_hidden_layers): places for name, places in indices.items()}
    for name, places in _convert(numbered, config, fused, whole_expansion).items():
        if name in rounded and places.ndim > 1:
            flat[places] = rounded[name]
    save_file(stored | as_weights(flat), folder / "model.safetensors")
