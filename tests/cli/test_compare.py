"""`snug compare`, and the speeds in `snug plan`."""

import json

import pytest

from tests.support.checkpoints import REAL_WIDTH, SMALL, save_random
from tests.support.gguf_files import save_gguf
from tests.support.hub import MODEL, running_hub

ELSEWHERE = ("--gpu", "none", "--host-memory", "64GiB", "--ram-bandwidth", "50")


@pytest.fixture
def config(tmp_path):
    REAL_WIDTH["qwen3_moe"].save_pretrained(tmp_path / "qwen")
    return tmp_path / "qwen"


def test_each_model_has_a_row_on_each_machine_with_the_speed_of_its_plan(command, config, small_moe):
    status, out, _ = command("compare", config, small_moe, *ELSEWHERE, "--gpu", "RTX 4090", "--json")
    rows = json.loads(out)
    assert status == 0
    assert [(row["model"], row["gpu"], row["fits"]) for row in rows] == [
        (str(model), gpu, True) for model in (config, small_moe) for gpu in (None, "rtx-4090")
    ]
    plan = json.loads(command("plan", config, *ELSEWHERE, "--json")[1])
    for key in ("speed", "speed_bounds", "max_model_len", "weight_formats"):
        assert rows[0][key] == plan[key]
    assert rows[1]["speed"]["decode"] > 5 * rows[0]["speed"]["decode"]


def test_the_table_says_why_a_row_has_no_speed_and_that_kernels_are_unchecked(command, config, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    status, out, _ = command("compare", config, tmp_path, "--gpu", "none", "--gpu", "h100", "--host-memory", "3GiB")
    rows = out.splitlines()[1:5]
    assert status == 0
    assert [row.rpartition("  ")[2] for row in rows] == ["(does not fit)", "(does not fit)", "(refused)", "(refused)"]
    text = " ".join(out.split())
    assert text.count("does not support the architecture bert") == 1
    assert "Host memory is" in text
    assert "Only memory is checked" in text


def test_a_repository_or_a_folder_of_gguf_files_lists_each_and_downloads_none(command, tmp_path, monkeypatch):
    original = save_random(SMALL["llama"], tmp_path / "original")
    folder = tmp_path / "repository"
    for name in ("A-F32", "A-F16"):
        save_gguf(original, folder / f"{name}.gguf")
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(folder)
        rows = json.loads(command("compare", MODEL, folder, *ELSEWHERE, "--json")[1])
        assert not hub.downloads
    assert [row["model"] for row in rows] == [f"{MODEL}:F16", f"{MODEL}:F32", *map(str, sorted(folder.iterdir()))]
    assert all(row["fits"] for row in rows)


def test_this_machines_cpu_is_timed(command, small_moe):
    status, out, _ = command("plan", small_moe, "--device", "cpu", "--skip-tokenizer-init")
    assert status == 0
    assert "Here, RAM reads" in out


def test_a_described_cpu_is_not_capped_and_its_figures_stay_out_of_the_command(command, config):
    _, out, _ = command("plan", config, "--gpu", "None", "--host-memory", "9TiB", "--ram-bandwidth", "50")
    assert "of 9,216.0 GiB" in out
    assert "That is if RAM reads 50 GB/s" in out
    assert "bandwidth" not in out.partition("To run it:")[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ram-bandwidth 90000000000", "counts GB/s"),
        ("--bus-bandwidth nan", "counts GB/s"),
        ("--gpu none --device cuda", "Leave one"),
        ("--gpu none --gpu-memory 8GiB", "caps a GPU"),
        ("./absent/folder/name", "There is no folder"),
    ],
)
def test_bad_input_is_named(command, config, flags, cause):
    status, out, errors = command("compare", config, *flags.split())
    assert (status, out) == (2, "")
    assert cause in errors


@pytest.mark.parametrize("verb", ["compare", "plan"])
@pytest.mark.parametrize("url", ["https://me:hunter2@example.invalid/a/b", "s3://bucket/a.gguf?token=hunter2"])
def test_a_url_for_a_model_is_refused_and_not_quoted(command, verb, url):
    status, out, errors = command(verb, url)
    assert status == 2
    assert "cannot be a URL" in errors
    assert "hunter2" not in out + errors
