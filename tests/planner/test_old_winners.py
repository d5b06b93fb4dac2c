"""Tiles that the release 1316e79 tuned are still used, and that release can go on sharing the cache.

Its own `store_winners` wrote the file, with a tile other than the default for each launch that `snug tune` would time
in `TRACED`.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from snugllm import fit
from snugllm.checkpoint.source import find_model
from snugllm.model.families import read_model
from snugllm.planner import tiles
from snugllm.planner.old_keys import current_key
from snugllm.planner.trace import trace_launches, trace_memory
from snugllm.planner.winners import load_winners, store_winners, winners_file
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload, Placement, Shard
from tests.support.gpus import H100, RTX_4090
from tests.support.published import save_config
from tests.support.tracing import without_flashinfer

RELEASED = Path(__file__).parents[1] / "data" / "tiles-v1-of-1316e79.json"
ITS_TRITON = "3.8.0"

IN_RAM = Offload(gpu_experts=8, stream_threshold=32, stream_buffer=2**28)
# Each case is a model, its weights, its cache's type, the most tokens in a step, and where its experts are.
TRACED = {
    RTX_4090: [("GLM-4.7", "bf16", "bfloat16", 512, None)],
    H100: [("Kimi-K2", "fp8-block", "float8_e4m3fn", 64, None), ("Kimi-K2", "int4-experts", "bfloat16", 512, IN_RAM)],
}

GONE = re.compile(
    r"""prefill_attention\[<=\ 4]  # No bucket with a prompt is that small.
    | dense_product\[<=\ 64].*16384x512  # So few tokens expand no latents.
    """,
    re.VERBOSE,
)
OLD_KEY = "gated_vector[<= 4](bfloat16, bfloat16, bfloat16, None, int32, int32, LAYOUT=plain_3072x5120, TOP_K=8)"
NEW_KEY = "gate_up_gemv[<= 4](bfloat16, bfloat16, bfloat16, None, LAYOUT=plain_3072x5120, TOP_K=8)"
RETUNED = {"BLOCK_N": 4, "BLOCK_K": 512, "num_warps": 8}


@pytest.fixture(autouse=True)
def released_cache(monkeypatch):
    monkeypatch.setattr(fit, "TRITON_VERSION", ITS_TRITON)
    winners_file().parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(RELEASED, winners_file())


def entries(file, gpu):
    return json.loads(file.read_text())[gpu.arch][ITS_TRITON]


def traced_launches(folder, gpu):
    target = without_flashinfer(gpu)
    launches = {}
    for model, weights, cache_dtype, tokens, offload in TRACED[gpu]:
        spec = read_model(find_model(str(save_config(folder, model, weights))).config(None))
        limits = Limits(max_model_len=8192, max_num_seqs=4, max_num_batched_tokens=tokens, kv_cache_tokens=8192)
        spec = replace(spec, cache_dtype=cache_dtype)
        placement = Placement(offload=offload)
        trace = trace_memory(spec, limits, placement, target)
        _, own = trace_launches(spec, limits, Shard(placement), target, trace.buckets, trace.ranks[0].lasting)
        launches |= own
    return launches


@pytest.mark.parametrize("gpu", TRACED, ids=lambda gpu: gpu.arch)
def test_every_released_winner_shows_as_tuned(tmp_path, monkeypatch, gpu):
    """Every tile is taken to fit, so that nothing is compiled."""
    monkeypatch.setattr(fit, "measure", lambda *_: fit.Footprint(shared_memory=0, spills=0, refusal=None))
    planned, _ = tiles.choose_tiles(traced_launches(tmp_path, gpu), gpu, load_winners(gpu))
    tuned = {current_key(key): launch.tile for key, launch in planned.items() if launch.tuned}
    released = {current_key(key): tile for key, tile in entries(RELEASED, gpu).items() if not GONE.match(key)}
    assert tuned.keys() == released.keys()
    for key, tile in released.items():  # A kernel that has learnt to start early does so with its winner too.
        assert tuned[key] in (tile, tile | {"launch_pdl": True})


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        (OLD_KEY, NEW_KEY),
        (NEW_KEY, NEW_KEY),
        ("prefill_attention[> 512](int32, GRANULE=1024)", "prefill_attention[> 512](RAGGED_MULTIPLE=1024)"),
        ("another[any](int32, GRANULE=8)", "another[any](GRANULE=8)"),
        ("no key", "no key"),
    ],
)
def test_only_what_was_renamed_changes_in_a_key(stored, today):
    assert current_key(stored) == today


def test_a_winner_for_any_size_serves_the_size_that_has_its_own_launch_today():
    winners = load_winners(H100)
    whole = [current_key(key) for key in entries(RELEASED, H100) if key.startswith("absorbed_attention[any]")]
    assert whole
    assert all(winners[key.replace("[any]", "[<= 4]")] == winners[key] for key in whole)


def test_tuning_again_replaces_a_released_winner_and_leaves_the_releases_entry():
    store_winners(RTX_4090, {NEW_KEY: RETUNED})
    assert load_winners(RTX_4090)[NEW_KEY] == RETUNED
    assert entries(winners_file(), RTX_4090) == entries(RELEASED, RTX_4090) | {NEW_KEY: RETUNED}


def test_a_released_winner_is_forgotten_and_stays_for_the_release():
    assert load_winners(RTX_4090)[NEW_KEY] == entries(RELEASED, RTX_4090)[OLD_KEY]
    store_winners(RTX_4090, {NEW_KEY: None})
    assert NEW_KEY not in load_winners(RTX_4090)
    stored = entries(winners_file(), RTX_4090)
    assert stored.items() >= entries(RELEASED, RTX_4090).items()
    assert all(stored.values())  # The release drops empty entries whenever it stores its own.

    store_winners(RTX_4090, {NEW_KEY: RETUNED})
    assert load_winners(RTX_4090)[NEW_KEY] == RETUNED
