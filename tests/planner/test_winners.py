"""What a plan makes of the tiles that `snug tune` has stored."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from snugllm import BadInputError, fit
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.tracer import LaunchRecorder
from snugllm.planner.winners import load_winners, store_winners, winners_file
from tests.support.gpus import H100, RTX_4090
from tests.support.operations import linear

WINNER = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 5, "launch_pdl": True}


def planned(gpu=H100):
    """A product's key, and its planned launch."""
    with torch.device("meta"):
        operation = linear(torch.bfloat16, tokens=50, rows=64, columns=256, kind="int4")
    operation.triton(operation.output(), recorder := LaunchRecorder(gpu, keep=True))
    (only,) = choose_tiles(recorder.launches, gpu, load_winners(gpu))[0].items()
    return only


def test_a_winner_is_taken_for_its_own_architecture_and_triton(monkeypatch):
    key, default = planned()
    store_winners(H100, {key: WINNER})
    _, tuned = planned(replace(H100, name="another card"))
    assert (tuned.tile, tuned.tuned, default.tuned) == (WINNER, True, False)
    assert not planned(RTX_4090)[1].tuned
    monkeypatch.setattr(fit, "TRITON_VERSION", "0.1")
    assert planned()[1] == default


def test_a_winner_that_does_not_fit_is_passed_over():
    key, _ = planned()
    store_winners(H100, {key: WINNER})
    limit = planned()[1].shared_memory - 1
    _, capped = planned(replace(H100, shared_memory=limit))
    assert not capped.tuned
    assert capped.shared_memory <= limit
    assert capped.passed_over[0] == (WINNER, f"needs {limit + 1:,} bytes of shared memory, and the limit is {limit:,}")


@pytest.mark.parametrize(
    "stale", [WINNER | {"BLOCK_K": 16}, WINNER | {"SPLITS": 2}, {"BLOCK_M": 32, "launch_pdl": True}], ids=str
)
def test_a_tile_that_the_kernel_does_not_offer_is_passed_over(stale):
    key, default = planned()
    store_winners(H100, {key: stale})
    assert planned()[1] == replace(default, passed_over=((stale, "it was tuned for another version of the kernel"),))


@pytest.mark.parametrize("damage", [b"", b'{"sm_90": {"3', b"\xff\xfe{}", b"[]", b'{"a": {"b": {"c": {"d": "e"}}}}'])
def test_a_damaged_file_is_ignored_with_a_warning_and_kept_aside(damage, capsys):
    store_winners(H100, {})
    winners_file().write_bytes(damage)
    assert not planned()[1].tuned
    assert f"Warning: The tuned tiles in {winners_file()} are ignored" in capsys.readouterr().err
    store_winners(H100, {"key": WINNER})
    assert load_winners(H100) == {"key": WINNER}
    assert winners_file().with_suffix(".damaged").read_bytes() == damage


def test_a_file_that_an_editor_saved_with_a_byte_order_mark_is_read():
    store_winners(H100, {"key": WINNER})
    winners_file().write_text(winners_file().read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_winners(H100) == {"key": WINNER}


def test_storing_keeps_what_others_stored_and_the_format_stays():
    store_winners(RTX_4090, {"theirs": WINNER | {"launch_pdl": True}})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store_winners(H100, {key: WINNER}), "abcd"))
    store_winners(H100, {"d": None})
    assert winners_file().name == "tiles-v1.json"
    assert json.loads(winners_file().read_text()) == {
        "sm_89": {fit.TRITON_VERSION: {"theirs": WINNER | {"launch_pdl": True}}},
        "sm_90": {fit.TRITON_VERSION: dict.fromkeys("abc", WINNER)},
    }


def test_a_linked_file_is_written_through(tmp_path):
    store_winners(H100, {"old": WINNER})
    shared = winners_file().replace(tmp_path / "shared.json")
    winners_file().symlink_to(shared)
    store_winners(H100, {"new": WINNER})
    assert json.loads(shared.read_text())["sm_90"][fit.TRITON_VERSION].keys() == {"old", "new"}


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SNUG_CACHE_DIR", str(tmp_path / "file"))
    assert load_winners(H100) == {}
    with pytest.raises(BadInputError, match="SNUG_CACHE_DIR"):
        store_winners(H100, {})
