"""A drafter is planned with its model. One that cannot serve it is refused or left out before weights are read."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError
from snugllm.compat.line import read_line
from snugllm.compat.translate import Translation
from snugllm.engine.startup import sequence
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from snugllm.spec.placement import Shard
from tests.support.checkpoints import SMALL, changed
from tests.support.drafters import LIMITS, save_dflash, save_eagle3, save_pair
from tests.support.hub import MODEL, running_hub

TARGET = SMALL["qwen3_moe"]
ON_CPU = {"device": "cpu", **LIMITS}


def planned(folder, drafter, **options):
    return Startup(folder, Options.parse(speculative_config=drafter, **ON_CPU | options)).review()


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(sequence, "load_runner", None)


def test_its_weights_stores_and_buffers_are_in_the_ledger(small_moe, tmp_path):
    drafter = save_eagle3(tmp_path, TARGET)
    plain, drafted = (planned(small_moe, each, kv_cache_tokens=256) for each in ({"method": "none"}, drafter))
    stored = sum(
        tensor.numel() * 4 for name, tensor in load_file(tmp_path / "model.safetensors").items() if name != "t2d"
    )
    assert drafted.device.items["weights"] - plain.device.items["weights"] == pytest.approx(stored, rel=0.03)
    assert drafted.device.items["kv_cache"] - plain.device.items["kv_cache"] == 256 * 2 * 14 * 4
    assert drafted.device.items["drafts"] > 0
    assert drafted.reads == plain.reads
    assert plain.to_json()["drafter"] is None
    assert drafted.to_json()["drafter"] == {"method": "eagle3", "num_speculative_tokens": 3}


def without(name, drafter):
    file = f"{drafter['model']}/model.safetensors"
    save_file({each: tensor for each, tensor in load_file(file).items() if each != name}, file)
    return drafter


def edited(drafter, **fields):
    file = Path(drafter["model"], "config.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))
    return drafter


REFUSED = {
    "block_size of 1": lambda folder: edited(save_dflash(folder, TARGET, [0]), block_size=1),
    "reads a hidden size of 60": lambda folder: save_eagle3(folder, changed("qwen3_moe", hidden_size=60)),
    "has 300 tokens": lambda folder: save_dflash(folder, changed("qwen3_moe", vocab_size=300), [0]),
    "input of layer 9": lambda folder: save_eagle3(folder, TARGET, taps=[1, 2, 9]),
    "is for 6 layers": lambda folder: save_dflash(folder, changed("qwen3_moe", num_hidden_layers=6), [0]),
    "needs the tensor fc.weight": lambda folder: without("fc.weight", save_eagle3(folder, TARGET)),
    "no config of a drafter for dflash": lambda folder: save_eagle3(folder, TARGET) | {"method": "dflash"},
    "no layer for multi-token prediction": lambda _: {"method": "mtp"},
    "There is no folder 'aaa": lambda _: {"model": 5000 * "a"},
    "There is no folder": lambda folder: {"model": f"{folder}/absent"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_one_that_does_not_belong_is_refused_or_left_out(cause, small_moe, tmp_path, no_loading):
    drafter = REFUSED[cause](tmp_path)
    with pytest.raises(BadInputError, match=cause):
        LLM(small_moe, speculative_config=drafter, **ON_CPU)
    plan = planned(small_moe, drafter | {"optional": True})
    assert plan.fits
    assert plan.model.drafter is None
    assert any("without the drafter" in warning and cause in warning for warning in plan.warnings)


def test_a_config_that_counts_a_layer_which_the_checkpoint_lacks_is_refused(tmp_path):
    save_pair("ngram", "deepseek_v3", tmp_path, num_nextn_predict_layers=1)
    with pytest.raises(BadInputError, match="no layer for multi-token prediction"):
        planned(tmp_path, {"method": "deepseek_mtp"})


def test_one_that_does_not_fit_is_refused_or_left_out(small_moe, tmp_path):
    drafter = edited(save_eagle3(tmp_path, TARGET), intermediate_size=2**24)
    options = {"load_format": "dummy", "host_memory": "4GiB"}
    plan = planned(small_moe, drafter, **options)
    assert not plan.fits
    assert "--speculative-config" in " ".join(plan.reasons)
    plan = planned(small_moe, drafter | {"optional": True}, **options)
    assert plan.fits
    assert any("does not fit beside the model" in warning for warning in plan.warnings)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_nodes_that_could_disagree_leave_an_optional_one_out(role, small_moe, tmp_path):
    drafter = save_eagle3(tmp_path, TARGET)
    assert planned(small_moe, drafter, role=role).model.drafter
    plan = planned(small_moe, drafter | {"optional": True}, role=role)
    assert plan.model.drafter is None
    assert any("the same --speculative-config" in warning for warning in plan.warnings)


@pytest.mark.parametrize(("fields", "is_used"), [({}, True), ({"intermediate_size": 8}, False)])
def test_an_optional_one_on_the_hub_is_left_out_if_its_download_shows_a_fault(
    fields, is_used, small_moe, tmp_path, monkeypatch
):
    edited(save_eagle3(tmp_path / "drafter", TARGET), **fields)
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(tmp_path / "drafter")
        drafter = {"model": MODEL, "optional": True}
        assert planned(small_moe, drafter).model.drafter
        assert "model.safetensors" not in hub.downloads
        with LLM(small_moe, speculative_config=drafter, **ON_CPU) as llm:
            assert bool(llm.plan.model.drafter) == is_used


def test_ranks_cut_no_scale_block_of_a_quantised_drafter(small_moe, tmp_path):
    drafter = save_eagle3(tmp_path, TARGET)
    edited(drafter, intermediate_size=384, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    plan = planned(small_moe, drafter, load_format="dummy", tensor_parallel_size=2)
    assert Shard(plan.placement, 1).width(384).own.start % 128 == 0


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "medusa"}, "method 'medusa', which Snug lacks"),
        ({"method": "eagle3"}, "needs a model"),
        ({"num_speculative_tokens": 3}, "needs a method"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "<= 15"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "above its prompt_lookup_max"),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, "no key 'rejection_sample_method'"),
        ({"method": ["mtp"]}, "which Snug lacks"),
        ("[1]", "--speculative-config cannot be"),
    ],
)
def test_a_bad_option_is_named(given, cause):
    with pytest.raises(BadInputError, match=cause):
        Options.parse(speculative_config=given)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 8",
            {"method": "mtp", "num_speculative_tokens": 3},
        ),
        ("--speculative-algo NEXTN", {"method": "mtp"}),
        ("--speculative-algorithm EAGLE3 --speculative-draft-model-path c/d", {"method": "eagle3", "model": "c/d"}),
        (
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 64",
            {"method": "ngram", "num_speculative_tokens": 15},
        ),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "enforce_eager": true}'""",
            {"method": "qwen3_next_mtp"},
        ),
        (
            "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
            {"method": "mtp", "num_speculative_tokens": 1},
        ),
    ],
)
def test_other_engines_flags_ask_for_an_optional_drafter(flags, expected):
    line = Translation(read_line(f"vllm serve a/b {flags}"), {}, serving=False)
    assert line.values == {"model": "a/b", "speculative_config": expected | {"optional": True}}
