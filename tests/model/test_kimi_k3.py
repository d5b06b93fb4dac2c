"""Kimi-K3 as it is published, against mlx-lm reading the same files."""

import pytest

from snugllm import LLM, BadInputError
from snugllm.spec.placement import Offload
from tests.support.checkpoints import SMALL, changed, save_random, spec_of
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise
from tests.support.published import in_published_layout

OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_tokens": 1024, "max_num_seqs": 4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_LINEAR = SMALL["kimi_k3"].text["linear_attn_config"]
_INDEXER = SMALL["kimi_k31"].text["dsa_config"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return in_published_layout(tmp_path_factory.mktemp("kimi_k3"))


@pytest.mark.parametrize("step_tokens", [256, 23], ids=["whole", "in-chunks"])
def test_it_matches_fresh_and_from_the_prefix_cache(published, step_tokens, capsys):
    with LLM(published, device="cpu", max_num_batched_tokens=step_tokens, **OPTIONS) as llm:
        assert_matches(published, "float32", *exercise(llm, [1, 59], new_tokens=3))
    assert "no use" not in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_its_experts_may_be_in_ram(published, device):
    offload = Offload(gpu_experts=2, stream_threshold=20, stream_buffer=20_000)
    with planning_with(offload), LLM(published, device=device, max_num_batched_tokens=24, **OPTIONS) as llm:
        assert llm.engine.runner.program.host.mailbox.x.shape[1] == 64  # Only latents cross the bus.
        assert_matches(published, "float32", *exercise(llm, [1, 59], new_tokens=3))


@pytest.mark.parametrize(
    "changes",
    [
        {"linear_attn_config": _LINEAR | {"gate_lower_bound": None}},
        {"attn_res_block_size": 1},
        {"dsa_config": _INDEXER | {"index_k_norm_type": "rmsnorm"}},
    ],
    ids=["unbounded-decay", "a-residual-a-layer", "rms-norm-in-the-indexer"],
)
def test_its_other_settings_match(tmp_path, changes):
    folder = save_random(changed("kimi_k3", **changes), tmp_path)
    with LLM(folder, device="cpu", **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [40], new_tokens=2))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"linear_attn_config": _LINEAR | {"use_full_rank_gate": False}}, "gate of low rank"),
        ({"linear_attn_config": _LINEAR | {"gate_lower_bound": 5.0}}, "gate_lower_bound"),
        ({"mla_use_nope": False}, "rotary positions"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rotary scaling"),
        ({"hidden_act": "silu"}, "activation silu"),
        ({"num_expert_group": 2}, "groups of experts"),
        ({"latent_moe_use_norm": False}, "without a norm"),
        ({"moe_router_activation_func": "softmax"}, "softmax scores"),
        ({"dsa_config": _INDEXER | {"index_rope_dim": 4}}, "indexer"),
        ({"dsa_config": _INDEXER | {"index_topk_freq": 2}}, "share an indexer"),
        ({"dsa_config": _INDEXER | {"dsa_layers": [2]}}, "dsa_layers must list"),
        ({"dsa_config": _INDEXER | {"dsa_layers": []}}, "dsa_layers must list"),
        ({"linear_attn_config": _LINEAR | {"kda_layers": [0, 1], "full_attn_layers": [2]}}, "counted from 1"),
    ],
)
def test_what_snug_lacks_is_refused_by_name(changes, named):
    with pytest.raises(BadInputError, match=named):
        spec_of(changed("kimi_k3", **changes))
