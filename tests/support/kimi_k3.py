"""Random checkpoints of Kimi-K3 in its published layout, and mlx-lm's logits for them. transformers lacks it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

EXPERT_MATRICES = r"\.experts\.\d+\.w\d\.weight$"

_PUBLISHED = {
    "model_type": "kimi_linear",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "num_hidden_layers": 93,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "attn_res_block_size": 12,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_expert_hidden_size": 3584,
    "routed_scaling_factor": 1.0,
    "latent_moe_use_norm": True,
    "tie_word_embeddings": False,
}

# As published, this does not list the latent projections, although they are not quantised.
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
}


def linear_attention(layers, *, heads=96, head_dim=128, period=4):
    """Every few layers, and the last, have latent attention. They are counted from 1."""
    full = sorted({*range(period, layers + 1, period), layers})
    return {
        "num_hidden_layers": layers,
        "linear_attn_config": {
            "full_attn_layers": full,
            "kda_layers": [layer for layer in range(1, layers + 1) if layer not in full],
            "num_heads": heads,
            "head_dim": head_dim,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
    }


class KimiK3Config:
    """It stands where other families have a config of transformers. Its keywords change the text model's fields."""

    model_type = "kimi_k3"
    tie_word_embeddings = False

    def __init__(self, text_config=None, model_type=None, architectures=None, **fields):
        self.text = _PUBLISHED | linear_attention(93) | (text_config or {}) | fields

    def to_dict(self):
        model_type = "kimi_k31" if "dsa_config" in self.text else "kimi_k3"
        return {"model_type": model_type, "architectures": ["KimiK3ForConditionalGeneration"], "text_config": self.text}

    def save_pretrained(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(self.to_dict()))


def shapes(config):
    """Return the shape of each tensor of the text model, by its published name."""
    text = SimpleNamespace(**config.text)
    hidden = text.hidden_size
    found = {"lm_head.weight": (text.vocab_size, hidden), "model.embed_tokens.weight": (text.vocab_size, hidden)}
    found |= {"model.norm.weight": (hidden,)} | _mix("model.output_attn_res", hidden)
    for index in range(text.num_hidden_layers):
        is_delta = index + 1 in text.linear_attn_config["kda_layers"]
        layer = {f"self_attn.{name}": shape for name, shape in (_delta if is_delta else _latent)(text).items()}
        layer |= _mlp("mlp", text.intermediate_size, hidden) if index < text.first_k_dense_replace else _experts(text)
        layer |= _mix("self_attention_res", hidden) | _mix("mlp_res", hidden)
        layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        found |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"language_model.{name}": shape for name, shape in found.items()}


def _mix(name, hidden):
    return {f"{name}_norm.weight": (hidden,), f"{name}_proj.weight": (1, hidden)}


def _mlp(name, width, hidden, projections=("gate_proj", "up_proj", "down_proj")):
    sides = [(width, hidden), (width, hidden), (hidden, width)]
    return {f"{name}.{projection}.weight": shape for projection, shape in zip(projections, sides, strict=True)}


def _delta(text):
    heads, width, taps = map(text.linear_attn_config.get, ("num_heads", "head_dim", "short_conv_kernel_size"))
    return {
        **{f"{name}_proj.weight": (heads * width, text.hidden_size) for name in "qkvg"},
        **{f"{name}_conv1d.weight": (heads * width, 1, taps) for name in "qkv"},
        "f_a_proj.weight": (width, text.hidden_size),
        "f_b_proj.weight": (heads * width, width),
        "b_proj.weight": (heads, text.hidden_size),
        "A_log": (max(heads, width),),
        "dt_bias": (heads * width,),
        "o_norm.weight": (width,),
        "o_proj.weight": (text.hidden_size, heads * width),
    }


def _latent(text):
    hidden = text.hidden_size
    heads = text.num_attention_heads
    found = {
        "q_a_proj.weight": (text.q_lora_rank, hidden),
        "q_a_layernorm.weight": (text.q_lora_rank,),
        "q_b_proj.weight": (heads * (text.qk_nope_head_dim + text.qk_rope_head_dim), text.q_lora_rank),
        "kv_a_proj_with_mqa.weight": (text.kv_lora_rank + text.qk_rope_head_dim, hidden),
        "kv_a_layernorm.weight": (text.kv_lora_rank,),
        "kv_b_proj.weight": (heads * (text.qk_nope_head_dim + text.v_head_dim), text.kv_lora_rank),
        "g_proj.weight": (heads * text.v_head_dim, hidden),
        "o_proj.weight": (hidden, heads * text.v_head_dim),
    }
    if sparse := vars(text).get("dsa_config"):
        index_heads, width = sparse["index_num_heads"], sparse["index_head_dim"]
        found["indexer.wq_b.weight"] = (index_heads * width, text.q_lora_rank)
        found["indexer.wk.weight"] = (width, hidden)
        found["indexer.weights_proj.weight"] = (index_heads, hidden)
        found["indexer.k_norm.weight"] = (width,)
        if sparse["index_k_norm_type"] == "layernorm":
            found["indexer.k_norm.bias"] = (width,)
    return found


def _experts(text):
    hidden = text.hidden_size
    latent = text.routed_expert_hidden_size
    found = {
        "gate.weight": (text.num_experts, hidden),
        "gate.e_score_correction_bias": (text.num_experts,),
        "routed_expert_down_proj.weight": (latent, hidden),
        "routed_expert_norm.weight": (latent,),
        "routed_expert_up_proj.weight": (hidden, latent),
        **_mlp("shared_experts", text.num_shared_experts * text.moe_intermediate_size, hidden),
    }
    for expert in range(text.num_experts):
        found |= _mlp(f"experts.{expert}", text.moe_intermediate_size, latent, ("w1", "w3", "w2"))
    return {f"block_sparse_moe.{name}": shape for name, shape in found.items()}


def save_random(config, folder, dtype):
    """Norms and biases are not constant, and some channels remember for hundreds of tokens."""
    torch.manual_seed(0)
    tensors = {"vision_tower.patch_embed.proj.weight": torch.randn(4, 4)}
    for name, shape in shapes(config).items():
        tensor = torch.randn(shape)
        if name.endswith("A_log"):
            tensor.mul_(0.3)[config.text["linear_attn_config"]["num_heads"] :] = 0
        elif name.endswith("dt_bias"):
            tensor.uniform_(-8, 1)
        elif len(shape) == 1:
            tensor.mul_(0.1 if "correction" in name else 0.3).add_(name.endswith("norm.weight"))
        else:
            tensor.mul_(shape[-1] ** -0.5)
        is_float32 = name.endswith(("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "correction_bias"))
        tensors[name] = tensor if is_float32 else tensor.to(dtype)
    KimiK3Config(config.text, dtype=str(dtype).removeprefix("torch.")).save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"))
    return folder


def mlx_logits(folder, dtype, prompts, answers):
    """Return mlx-lm's logits for each token of each answer. It has no indexer, so K3.1 takes that of transformers."""
    import mlx.core as mx
    from mlx.utils import tree_map_with_path
    from mlx_lm.utils import load_model

    mx.disable_compile()  # On a CPU, that would run a C++ compiler.
    own_type = getattr(mx, str(dtype).removeprefix("torch."))
    text = json.loads(Path(folder, "config.json").read_bytes())["text_config"]
    model, _ = load_model(Path(folder), strict="dsa_config" not in text, model_config={"model_type": "kimi_k3"})
    model.set_dtype(mx.float32)
    model.update(
        tree_map_with_path(
            lambda name, each: each.astype(own_type) if _is_rounded(model, name) else each, model.parameters()
        )
    )
    for index, layer in enumerate(model.layers):
        if hasattr(layer.mlp, "switch_mlp"):
            layer.mlp.switch_mlp = _in_float32(layer.mlp.switch_mlp)
        if "dsa_config" in text and not layer.is_linear:
            indexer = _indexer(text, folder, f"language_model.model.layers.{index}.self_attn.indexer.")
            layer.self_attn = _with_indexer(layer.self_attn, indexer.to(dtype))
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows.append(_to_torch(model(mx.array([prompt + answer[:-1]]))[0, -len(answer) :]))
    return torch.cat(rows)


def _is_rounded(model, name):
    return model.cast_predicate(name) and "switch_mlp" not in name


def _in_float32(experts):
    """On a CPU, mlx has unquantised experts in no other type."""
    import mlx.core as mx

    return lambda x, chosen: experts(x.astype(mx.float32), chosen).astype(x.dtype)


def _to_torch(array):
    import mlx.core as mx

    return torch.from_numpy(np.array(array.astype(mx.float32)))


def _indexer(text, folder, prefix):
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Config, DeepseekV32Indexer

    sparse = text["dsa_config"]
    sizes = {name: text[name] for name in ("hidden_size", "q_lora_rank", "qk_rope_head_dim")}
    sizes |= {name: sparse[name] for name in ("index_head_dim", "index_topk")}
    indexer = DeepseekV32Indexer(DeepseekV32Config(index_n_heads=sparse["index_num_heads"], **sizes), layer_idx=0)
    norm = {"layernorm": torch.nn.LayerNorm, "rmsnorm": torch.nn.RMSNorm}[sparse["index_k_norm_type"]]
    indexer.k_norm = norm(sparse["index_head_dim"], eps=text["rms_norm_eps"])
    tensors = load_file(Path(folder, "model.safetensors"))
    indexer.load_state_dict({name.removeprefix(prefix): each for name, each in tensors.items() if prefix in name})
    return indexer


def _with_indexer(attention, indexer):
    import mlx.core as mx

    def attend(x, _mask, cache):
        tokens = x.shape[1]
        dtype = indexer.wk.weight.dtype
        latents = _to_torch(attention.q_a_layernorm(attention.q_a_proj(x))).to(dtype)
        cosines = torch.ones(1, tokens, indexer.qk_rope_head_dim, dtype=dtype)  # No angle turns anything.
        chosen = indexer(_to_torch(x).to(dtype), latents, (cosines, 0 * cosines), torch.arange(tokens + 1)[None])[0]
        seen = (chosen[:, :, None] == torch.arange(tokens)).any(1)
        return attention(x, mx.array(seen.numpy()), cache)

    return attend
