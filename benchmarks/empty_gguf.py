"""This writes a GGUF file of a Qwen3 MoE's shape, for random weights. Its tensors are a hole, which takes no disk."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Tensors = dict[str, tuple[tuple[int, ...], Type]]


def save_gguf(config: Mapping[str, Any], stored_as: Type, path: Path) -> None:
    """Every matrix is `stored_as`, but for the routers and the head, which are as llama.cpp makes them for Q4_K."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-6)

    total = 0
    for name, (shape, tensor_type) in _tensors(config, stored_as).items():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, tensor_type)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, raw_dtype=tensor_type)
        total += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)


def _tensors(config: Mapping[str, Any], stored_as: Type) -> Tensors:
    hidden = config["hidden_size"]
    head = config["head_dim"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    experts = config["num_experts"]
    width = config["moe_intermediate_size"]
    layer: Tensors = {
        "attn_norm": ((hidden,), Type.F32),
        "attn_q": ((queries, hidden), stored_as),
        "attn_k": ((keys, hidden), stored_as),
        "attn_v": ((keys, hidden), stored_as),
        "attn_q_norm": ((head,), Type.F32),
        "attn_k_norm": ((head,), Type.F32),
        "attn_output": ((hidden, queries), stored_as),
        "ffn_norm": ((hidden,), Type.F32),
        "ffn_gate_inp": ((experts, hidden), Type.F32),
        "ffn_gate_exps": ((experts, width, hidden), stored_as),
        "ffn_up_exps": ((experts, width, hidden), stored_as),
        "ffn_down_exps": ((experts, hidden, width), stored_as),
    }
    return {
        "token_embd": ((config["vocab_size"], hidden), stored_as),
        "output_norm": ((hidden,), Type.F32),
        "output": ((config["vocab_size"], hidden), Type.Q6_K),
        **{f"blk.{index}.{name}": each for index in range(config["num_hidden_layers"]) for name, each in layer.items()},
    }
