"""What llama.cpp's converter does beyond the usual to DeepSeek-V4, GLM-5.3-Flash and Qwen3.8-Flash-Next.

tests/checkpoint/gguf/test_converter.py compares these files with the converter's own.
"""

import re

import gguf
import numpy as np

from tests.support import gguf_hybrids, gguf_kimi

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}

_HASH_KEYS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}

# In turn, each of these replaces a part of a name.
_MIXERS = {r"(hc_\w+_(fn|base|scale))$": r"\1.weight"}
_DEEPSEEK = {
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^head": "output",
    r"^(model\.hc_head\.hc|mtp\.0\.hc_head)_(\w+)": r"output_hc_\2.weight",
    r"^mtp\.0\.norm": "blk.MTP.nextn.shared_head_norm",
    r"^mtp\.0\.([eh]norm|[eh]_proj)": r"blk.MTP.nextn.\1",
    r"^mtp\.0": "blk.MTP",
    r"^model\.layers": "blk",
    **_MIXERS,
    r"attn\.attn_sink": "attn_sinks.weight",
    r"attn\.(indexer\.)?compressor\.w?": lambda found: "indexer_compressor_" if found[1] else "attn_compressor_",
    r"_ape$": "_ape.weight",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"attn\.q_norm": "attn_q_a_norm",
    r"attn\.norm": "attn_kv_a_norm",
    r"attn\.wo": "attn_output",
    r"attn\.w": "attn_",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid.weight",
    r"ffn\.gate": "ffn_gate_inp",
    r"ffn\.shared_experts\.w(\d)": lambda found: f"ffn_{('gate', 'down', 'up')[int(found[1]) - 1]}_shexp",
    r"^blk(\.\w+\.ffn\.experts)": r"model.layers\1",
}
_GLM = {
    r"^model\.layers(\.\d+\.hc_)": r"blk\1",
    **_MIXERS,
    r"^model\.layers(\.\d+\.)self_attn\.indexer\.index_kpool_compress_(\w+)": r"blk\1indexer_compressor_\2.weight",
}
_QWEN = {
    r"^mtp\.fc_(e|h)\w+": r"blk.MTP.nextn.\1_proj",
    r"^mtp\.hyper_connection_mixer\.": "blk.MTP.nextn.hc_head_",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"^model\.layers(\.\d+\.)attn_hyper_connection\.": r"blk\1hc_attn_",
    r"^model\.layers(\.\d+\.)mlp_hyper_connection\.": r"blk\1hc_ffn_",
    r"_hc_norm(?<!output_hc_norm)": "_norm",
    r"input_mix_weight_": "",
    r"block_inject_weight": "inject",
    r"^model\.layers(\.\d+\.)ple\.(\w+?)(_proj)?\.": r"blk\1ple_\2.",
    r"^model\.layers(\.\d+\.)self_attn\.indexer\.": r"blk\1indexer.",
    r"(indexer\..)_layernorm": r"\1_norm",
}


def has_streams(config):
    return config.model_type in _REARRANGERS


def add_config(writer, config, weights):
    keys = _qwen_keys(config, weights) if config.model_type == "qwen4_exp_text" else _mixed_keys(config)
    for key, value in keys.items():
        add_key(writer, key, value)


def add_key(writer, key, value):
    """Add one of the architecture's keys, or replace it."""
    items = gguf.GGUFValueType.UINT64 if key.removeprefix("ple.") in _HASH_KEYS.values() else None
    writer.kv_data[0][f"{writer.arch}.{key}"] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value), items)


def _mixed_keys(config):
    limits = [config.swiglu_limit] * (config.num_hidden_layers + 1)
    return {
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
        **(_deepseek_keys(config) if config.model_type == "deepseek_v4" else _glm_keys(config)),
    }


def _deepseek_keys(config):
    return {
        "rope.freq_base": config.rope_theta,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.compress_ratios": [RATIOS[kind] for kind in config.layer_types] + [0],
        "attention.compress_rope_freq_base": config.compress_rope_theta,
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "expert_gating_func": 4,
    }


def _glm_keys(config):
    keys = {
        "attention.head_count_kv": [int(kind != "linear_attention") for kind in config.layer_types] + [1],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": config.index_kpool,
        "attention.indexer.kpool_select_tail": True,
        "attention.indexer.types": [kind == "full" for kind in config.indexer_types],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "kda.head_dim": config.linear_head_dim,
    }
    return keys | ({"kda.gate_lower_bound": config.linear_lower_bound} if config.linear_lower_bound else {})


def _qwen_keys(config, weights):
    ratio = config.indexer_compress_ratio
    keys = {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [ratio * (kind != "linear_attention") for kind in config.layer_types] + [ratio],
    }
    if not config.ple_layer_ids:
        return keys
    hashes = f"model.layers.{config.ple_layer_ids[0] - 1}.ple.ple_embedding"
    return keys | {
        "ple.layers": [number - 1 for number in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "embedding_length_per_layer_input": weights[f"{hashes}.ngram_embedding.shard_0.weight"].shape[1],
        **{f"ple.{key}": weights[f"{hashes}.{name}"].tolist() for name, key in _HASH_KEYS.items()},
    }


def rearrange(weights, config):
    """Return the tensors under names that the gguf package knows, or else under GGUF's own."""
    tensors = dict(_REARRANGERS[config.model_type](weights, config))
    nextn = f"blk.{config.num_hidden_layers}.nextn"
    if f"{nextn}.e_proj.weight" in tensors:
        halves = [tensors.pop(f"{nextn}.{side}_proj.weight") for side in "eh"]
        tensors[f"{nextn}.eh_proj.weight"] = np.concatenate(halves, axis=1)
    return tensors.items()


def _renamed(weights, replacements, config):
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        renamed[name.replace("MTP", str(config.num_hidden_layers))] = tensor
    return renamed


def _deepseek(weights, config):
    """The file has one final mixer, so that of multi-token prediction replaces the model's."""
    in_turn = sorted(weights.items(), key=lambda item: item[0].startswith("mtp."))
    return _renamed(dict(in_turn), _DEEPSEEK, config).items()


def _glm(weights, config):
    text = {name: each for name, each in weights.items() if "visual" not in name}
    return gguf_kimi.rearrange(
        {f"language_model.{name}": each for name, each in _renamed(text, _GLM, config).items()}, config
    )


def _qwen(weights, config):
    others = {name: tensor for name, tensor in weights.items() if "ple_embedding" not in name}
    for name, tensor in gguf_hybrids.rearrange(_renamed(others, _QWEN, config), config):
        if "index_qk_proj" in name:
            yield name.replace("index_qk", "q"), tensor[: -config.indexer_head_dim]
            yield name.replace("index_qk", "k"), tensor[-config.indexer_head_dim :]
        else:
            yield name, tensor[:, 0] if "ple_conv1d" in name else tensor
    shards = {int(found[1]): each for name, each in weights.items() if (found := re.search(r"shard_(\d+)", name))}
    if shards:
        yield "per_layer_token_embd.weight", np.concatenate([shards[index] for index in sorted(shards)])


_REARRANGERS = {"deepseek_v4": _deepseek, "glm5_next_text": _glm, "qwen4_exp_text": _qwen}
