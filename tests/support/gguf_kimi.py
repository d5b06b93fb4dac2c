"""What llama.cpp's converter does beyond the usual to Kimi-K3 and K3.1.

tests/checkpoint/gguf/test_converter.py compares these files with the converter's own.
"""

import re

import gguf
import numpy as np

_RENAMED = {
    "self_attention_res_norm.weight": "attn_res_score.norm",
    "self_attention_res_proj.weight": "attn_res_score.proj",
    "mlp_res_norm.weight": "ffn_res_score.norm",
    "mlp_res_proj.weight": "ffn_res_score.proj",
    "self_attn.A_log": "ssm_a",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.indexer.wq_b.weight": "indexer.attn_q_b.weight",
    "self_attn.indexer.wk.weight": "indexer.attn_k.weight",
    "self_attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj.weight": "indexer.proj.weight",
    "block_sparse_moe.routed_expert_down_proj.weight": "ffn_routed_down.weight",
    "block_sparse_moe.routed_expert_norm.weight": "ffn_routed_norm.weight",
    "block_sparse_moe.routed_expert_up_proj.weight": "ffn_routed_up.weight",
}


class TextConfig:
    """It has the text model's fields as a config of transformers would."""

    def __init__(self, fields):
        vars(self).update(fields)
        del self.num_key_value_heads  # The file has a count for each layer instead.
        self.model_type = "kimi_k31" if "dsa_config" in fields else "kimi_k3"
        self.rope_parameters = {"rope_type": "default", "rope_theta": 10000.0}

    def to_dict(self):
        return vars(self)


def add_config(writer, config):
    linear = config.linear_attn_config
    is_latent = [index + 1 in linear["full_attn_layers"] for index in range(config.num_hidden_layers)]
    writer.add_head_count_kv([int(each) for each in is_latent])
    writer.add_ssm_conv_kernel(linear["short_conv_kernel_size"])
    writer.add_kda_head_dim(linear["head_dim"])
    if "gate_lower_bound" in linear:
        writer.add_float32(f"{writer.arch}.kda.gate_lower_bound", linear["gate_lower_bound"])
    writer.add_expert_used_count(config.num_experts_per_token)
    writer.add_expert_shared_count(config.num_shared_experts)
    writer.add_expert_weights_norm(config.moe_renormalize)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_uint32(f"{writer.arch}.expert_latent_length", config.routed_expert_hidden_size)
    writer.add_float32(f"{writer.arch}.activation.situ_beta", config.activation_situ_beta)
    writer.add_float32(f"{writer.arch}.activation.situ_linear_beta", config.activation_situ_linear_beta)
    writer.add_uint32(f"{writer.arch}.attn_res.block_size", config.attn_res_block_size)
    if config.model_type == "kimi_k31":
        writer.add_indexer_head_count(config.dsa_config["index_num_heads"])
        writer.add_indexer_key_length(config.dsa_config["index_head_dim"])
        writer.add_indexer_top_k(config.dsa_config["index_topk"])
        writer.add_array(f"{writer.arch}.attention.indexer.types", is_latent)
        writer.add_layer_norm_eps(config.rms_norm_eps)


def rearrange(weights, config):
    """Yield the text model's tensors under names that the gguf package knows, or else under GGUF's own."""
    for published, tensor in weights.items():
        if not published.startswith("language_model."):
            continue
        name = published.removeprefix("language_model.")
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        layer, own = found.groups() if found else (None, name)
        if own in _RENAMED:
            yield f"blk.{layer}.{_RENAMED[own]}", tensor
        elif own.startswith("model.output_attn_res_"):
            yield "output_res_score.norm" if "norm" in own else "output_res_score.proj", tensor
        elif own == "self_attn.g_proj.weight":
            is_latent = int(layer) + 1 in config.linear_attn_config["full_attn_layers"]
            yield f"blk.{layer}.{'attn_gate' if is_latent else 'ssm_g'}.weight", tensor
        else:
            yield name, tensor[None] if "conv1d" in own else tensor


def recompute(tensors, config):
    for name in list(tensors):
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(tensors[name][: config.num_attention_heads])
        elif name.endswith("res_score.norm"):
            module = name.removesuffix(".norm")
            tensors[f"{module}.weight"] = tensors.pop(name) * tensors.pop(f"{module}.proj")[0]
