"""The planner shares memory out between states, snapshots, pages and experts, and says what it chose."""

from dataclasses import replace

import pytest

from snugllm.cli.report import report
from snugllm.engine.startup.forecast import Forecast
from snugllm.planner.deployment import Deployment
from snugllm.planner.planner import plan_memory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, RTX_4090

_DEPTH = {"layer_types": None, "max_position_embeddings": 262144}
QWEN = spec_of(REAL_WIDTH["qwen3_5_moe"], **_DEPTH, num_hidden_layers=40, num_experts=256, vocab_size=248320)
GPT_OSS = spec_of(REAL_WIDTH["gpt_oss"], layer_types=None, num_hidden_layers=24, num_local_experts=8)
SMALL_CARD = replace(RTX_4090, memory=16 * GIB, free_memory=16 * GIB)


def plan(model, gpu):
    return plan_memory("model", model, Machine(gpu, 128 * GIB), Options())


@pytest.mark.parametrize(
    ("gpu", "slots", "snapshots", "context"),
    [(H100, 32, 16, 200_000), (SMALL_CARD, 8, 4, 65_536), (None, 16, 16, 65_536)],
    ids=["h100", "experts-in-ram", "cpu"],
)
def test_qwen3_5_has_room_for_several_agents_and_a_long_context(gpu, slots, snapshots, context):
    made = plan(QWEN, gpu)
    limits = made.limits
    assert made.fits
    assert limits.max_num_seqs >= slots
    assert limits.snapshots >= snapshots
    assert limits.max_model_len >= context

    state = 30 * (32 * 128 * 128 * 4 + 4 * 8192 * 2)
    items = made.device.items
    assert (items["states"], items["snapshots"]) == (limits.max_num_seqs * state, limits.snapshots * state)
    deployment = Deployment(QWEN, Machine(gpu, 128 * GIB), Options())
    text = " ".join(report(Forecast(deployment, made, None), [], ServerOptions()).split())
    assert "a request's states 61.9 MiB" in text
    assert gpu is None or "as much as 3,168 tokens of the KV cache" in text


def test_small_snapshots_are_not_more_than_the_pool_has_prefixes_for():
    limits = plan(GPT_OSS, RTX_4090).limits
    assert limits.max_num_seqs == 256
    assert 64 <= limits.snapshots <= limits.kv_cache_tokens // 512
