"""What llama.cpp's converter does beyond the usual to Qwen3-Next, Qwen3.5, gpt-oss and Gemma 4.

tests/checkpoint/gguf/test_converter.py compares these files with the converter's own.
"""

import re

import numpy as np


def has_delta_rule(config):
    return hasattr(config, "linear_num_key_heads")


def add_delta_rule(writer, config):
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    marks = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", marks)


def add_gemma(writer, config):
    layers = config.per_layer_config
    writer.add_key_length(layers[config.layer_types.index("full_attention")].head_dim)
    writer.add_key_length_swa(layers[config.layer_types.index("sliding_attention")].head_dim)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])


def proportional_divisors(config):
    pairs = config.per_layer_config[config.layer_types.index("full_attention")].head_dim // 2
    turning = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
    return np.float32([1] * turning + [1e30] * (pairs - turning))


def recompute(tensors):
    for name, tensor in tensors.items():
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(tensor)
        elif (name.endswith("norm.weight") and "ssm_norm" not in name) or ".ple_norm_" in name:
            tensors[name] = tensor + 1


def rearrange(weights, config):
    """Yield the tensors under names that the gguf package knows, or else under GGUF's own."""
    for name, tensor in weights.items():
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        layer, own = found.groups() if found else (None, name)
        if own.startswith("linear_attn."):
            yield from ((f"blk.{layer}.{part}", each) for part, each in _delta_net(own, tensor, config).items())
        elif re.fullmatch(r"(mlp\.)?experts\.(gate_up|down)_proj(_bias)?", own):
            yield from ((f"blk.{layer}.{part}", each) for part, each in _stack(own, tensor, config).items())
        elif own in _RENAMED:
            yield f"blk.{layer}.{_RENAMED[own]}", tensor.reshape(-1)
        else:
            yield name, tensor


_RENAMED = {
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def _stack(name, tensor, config):
    part = "bias" if name.endswith("bias") else "weight"
    if config.model_type == "gpt_oss" and part == "weight":
        tensor = tensor.swapaxes(1, 2)
    if "down" in name:
        return {f"ffn_down_exps.{part}": tensor}
    if config.model_type == "gemma4_text":
        return {"ffn_gate_up_exps.weight": tensor}
    gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if config.model_type == "gpt_oss" else np.split(tensor, 2, axis=1)
    return {f"ffn_gate_exps.{part}": gate, f"ffn_up_exps.{part}": up}


def _delta_net(name, tensor, config):
    key_heads = config.linear_num_key_heads
    key_dim = config.linear_key_head_dim
    members = config.linear_num_value_heads // key_heads

    def tiled(rows, first=0):
        if config.model_type == "qwen3_next":
            return rows
        values = rows[first:].reshape(key_heads, members, -1).swapaxes(0, 1)
        return np.concatenate([rows[:first], values.reshape(rows[first:].shape)])

    match name.split(".")[1]:
        case "in_proj_qkvz":
            ends = np.cumsum([key_dim, key_dim, members * config.linear_value_head_dim])
            by_head = np.split(tensor.reshape(key_heads, -1, config.hidden_size), ends, axis=1)
            *qkv, gate = (part.reshape(-1, config.hidden_size) for part in by_head)
            return {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gate}
        case "in_proj_qkv":
            return {"attn_qkv.weight": tiled(tensor, first=2 * key_heads * key_dim)}
        case "conv1d":
            return {"ssm_conv1d.weight": tiled(tensor[:, 0], first=2 * key_heads * key_dim)}
        case "out_proj":
            return {"ssm_out.weight": tiled(tensor.T).T}
        case "norm":
            return {"ssm_norm.weight": tensor}
        case module:
            return {_BY_VALUE_HEAD[module]: tiled(tensor)}


_BY_VALUE_HEAD = {
    "in_proj_z": "attn_gate.weight",
    "in_proj_ba": "ssm_ba.weight",
    "in_proj_b": "ssm_beta.weight",
    "in_proj_a": "ssm_alpha.weight",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
}
