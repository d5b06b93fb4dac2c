"""The forward pass that the planner traces for several ranks, run on three and compared with transformers."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import assert_matches
from tests.support.writers import WRITERS, quantise

RANKS = 3
_BLOCKS = {"hidden_size": 256, "intermediate_size": 160, "num_hidden_layers": 2}
_LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 20,
    "v_head_dim": 64,
    "moe_intermediate_size": 384,
}

# The family, changes to its config, its format, and whether ranks end up with whole experts.
CASES = {
    "repeated-kv-heads-and-biases": ("llama", {}, None, False),
    "one-kv-head-and-a-tied-head": ("qwen3", {}, None, False),
    "a-rank-without-heads": ("qwen2", {"num_attention_heads": 2}, None, False),
    "fused-experts-in-uneven-slices": ("granitemoe", {"intermediate_size": 90, "num_local_experts": 4}, None, False),
    "a-rank-without-experts": ("mixtral", {"num_local_experts": 2}, None, True),
    "latent-with-an-empty-slice": ("deepseek_v2", {"moe_intermediate_size": 10}, None, True),
    "fp8-blocks": ("deepseek_v3", _BLOCKS | _LATENT, "fp8-ragged-block", False),
    "int4": ("glm4_moe", _BLOCKS | {"moe_intermediate_size": 64, "head_dim": 32}, "int4-asymmetric", True),
}


def test_ranks_together_match_transformers(tmp_path):
    for name, (family, changes, weights, _) in CASES.items():
        config = type(SMALL[family])(**SMALL[family].to_dict() | changes)
        original = save_random(config, tmp_path / (f"{name}-original" if weights else name))
        if weights:
            quantise(original, tmp_path / name, WRITERS[weights]())

    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [
        [sys.executable, "-m", "tests.support.ranks", tmp_path, str(n), str(RANKS), *CASES] for n in range(RANKS)
    ]
    ranks = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) for command in commands]
    assert [rank.wait() for rank in ranks] == [0] * RANKS

    for name, (_, _, weights, whole) in CASES.items():
        (whole_experts, first), *others = (torch.load(tmp_path / name / f"rank{n}.pt") for n in range(RANKS))
        assert whole_experts == whole, name
        assert all(torch.equal(first[2], logits) for _, (_, _, logits) in others), name
        assert_matches(tmp_path / name / ("decoded" if weights else ""), "float32", *first)
