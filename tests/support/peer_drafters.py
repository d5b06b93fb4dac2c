"""These small models and drafters have sizes that vLLM's kernels take, and weights that depend on their names alone.

    python -m tests.support.peer_drafters FOLDER

saves them all, for benchmarks/peers/vllm_drafts.py. Every token takes all the experts, so rounding changes no route.
"""

import json
import re
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import (
    DeepseekV3Config,
    Glm4MoeConfig,
    Glm4MoeLiteConfig,
    GlmMoeDsaConfig,
    Qwen3_5MoeTextConfig,
    Qwen3MoeConfig,
    Qwen3NextConfig,
)

from tests.support.checkpoints import save_random
from tests.support.drafters import add_mtp, drawn, save_dflash, save_eagle3

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 64}
_SIGMOID = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
_LATENT = _SIZES | _SIGMOID | {"num_key_value_heads": 4, "q_lora_rank": 128, "scoring_func": "sigmoid"}
_UNSCALED = {"routed_scaling_factor": 1.0}  # In float16, vLLM divides by this, and forgets to in the MTP's residual.
_HYBRID = _GROUPED | {
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN3 = Qwen3MoeConfig(**_GROUPED | {"num_hidden_layers": 8, "num_experts": 4, "norm_topk_prob": True})
_DRAFTER = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_EVERY_NORM = {"norm_before_fc": True, "fc_norm": True, "norm_output": True}

_WITH_MTP = {
    "deepseek_v3": DeepseekV3Config(**_LATENT | _UNSCALED),
    "glm4_moe": Glm4MoeConfig(**_GROUPED | _SIGMOID, use_qk_norm=True, attention_bias=True),
    "glm4_moe_lite": Glm4MoeLiteConfig(**_LATENT | _UNSCALED),
    "glm_moe_dsa": GlmMoeDsaConfig(**_LATENT | {"num_attention_heads": 8, "num_key_value_heads": 8}),
    "qwen3_next": Qwen3NextConfig(**_HYBRID),
    "qwen3_5_moe": Qwen3_5MoeTextConfig(**_HYBRID, rope_parameters=_THREE_AXES | {"partial_rotary_factor": 0.25}),
}
_OF_QWEN3 = {
    "eagle3": lambda folder: save_eagle3(folder, _QWEN3, **_DRAFTER),
    "eagle3-speculators": lambda folder: save_eagle3(folder, _QWEN3, [1, 3, 7], speculators={}, **_DRAFTER),
    "eagle3-norms": lambda folder: save_eagle3(folder, _QWEN3, [1, 3, 7], speculators=_EVERY_NORM, **_DRAFTER),
    "dflash": lambda folder: save_dflash(folder, _QWEN3, results_of=[0, 3, 6], **_DRAFTER),
    "dflash-speculators": lambda folder: save_dflash(folder, _QWEN3, [1, 4], speculators=True, **_DRAFTER),
}
CASES = [*_WITH_MTP, *_OF_QWEN3]


def save_case(case, folder):
    """Save a model and its drafter, and return the drafter's option."""
    save_random(_WITH_MTP.get(case, _QWEN3), folder)
    file = folder / "model.safetensors"
    save_file({name: drawn(name, tensor.shape) for name, tensor in load_file(file).items()}, file)
    drafter = add_mtp(folder) if case in _WITH_MTP else _OF_QWEN3[case](folder / "drafter")
    if case == "qwen3_5_moe":
        _as_published_with_vision(folder)
    return drafter | {"num_speculative_tokens": 3}


def _as_published_with_vision(folder):
    text = json.loads((folder / "config.json").read_bytes())
    outer = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text, "tie_word_embeddings": False}))
    weights = load_file(folder / "model.safetensors")
    renamed = {re.sub(r"^model\.", "model.language_model.", name): weights[name] for name in weights}
    save_file(renamed, folder / "model.safetensors")


if __name__ == "__main__":
    for name in CASES:
        own = Path(sys.argv[1], name)
        option = save_case(name, own)
        option |= {"model": "drafter"} if "model" in option else {}
        (own / "speculative_config.json").write_text(json.dumps(option))
