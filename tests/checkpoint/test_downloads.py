"""Weights come several at once, under one progress bar, if the disk has room."""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from snugllm import LLM, SnugError
from snugllm.checkpoint.downloads import Download
from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from tests.support.bars import record_bars
from tests.support.checkpoints import SMALL, save_random
from tests.support.hub import MODEL, running_hub
from tests.support.tokenisers import save_tokeniser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tokeniser(save_random(SMALL["llama"], tmp_path_factory.mktemp("model"), max_shard_size="40KB"))
    (folder / "pytorch_model.bin").write_bytes(b"the same weights again")
    return folder


@pytest.fixture
def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}


@pytest.fixture
def hub(monkeypatch, tmp_path, folder):
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(folder)
        yield hub


def set_free_space(monkeypatch, free):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))


def weights_in(downloads):
    return sorted(name for name in downloads if name.endswith((".safetensors", ".bin")))


def test_shards_are_fetched_at_once_and_no_other_weights_are(hub, sizes):
    source = find_model(MODEL)
    source.file("model.safetensors.index.json")
    assert 1 < len(sizes) <= 8
    hub.after_download = threading.Barrier(len(sizes), timeout=30).wait  # No reply starts until all are asked for.
    list_tensors(source)
    assert weights_in(hub.downloads) == sorted(sizes)


@pytest.mark.parametrize("failing", ["(?!)", "/tree/", "/api/"], ids=["hub", "no trees", "no lists"])
def test_one_bar_counts_each_byte_once(hub, folder, sizes, failing, monkeypatch, capfd):
    bars = record_bars(monkeypatch, "snugllm.checkpoint.downloads")
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The client then draws its own bars without a terminal.
    hub.failing = failing
    assert list_tensors(find_model(MODEL)).keys() == list_tensors(find_model(str(folder))).keys()
    list_tensors(find_model(MODEL))
    assert [(total, sum(amounts)) for total, amounts in bars] == [(sum(sizes.values()),) * 2]
    assert "%|" not in capfd.readouterr().err


def test_a_disk_without_room_for_all_is_refused_before_any_is_fetched(hub, sizes, monkeypatch):
    set_free_space(monkeypatch, sum(sizes.values()) - 1)
    with pytest.raises(SnugError, match=r"need [\d.]+ KiB on the disk of .*cache.* free.*--download-dir"):
        list_tensors(find_model(MODEL))
    assert not weights_in(hub.downloads)


def test_what_the_cache_holds_needs_no_room(hub, folder, sizes, monkeypatch):
    first, *others = sizes
    find_model(MODEL).file(first)
    hub.commit(folder)  # A new commit with the same weights
    set_free_space(monkeypatch, sum(sizes[name] for name in others))
    list_tensors(find_model(MODEL))
    assert weights_in(hub.downloads) == sorted(sizes)


def test_the_bar_counts_what_another_rank_fetches(monkeypatch, tmp_path):
    amounts = []
    is_seen = threading.Event()

    def advance(amount):
        amounts.append(amount)
        if amount:
            is_seen.set()

    def wait_for_other_rank(_):
        (tmp_path / "tag.1234.incomplete").write_bytes(b"abc")
        is_seen.wait(30)

    monkeypatch.setattr("snugllm.checkpoint.downloads.progress_bar", lambda *_: nullcontext(advance))
    Download([SimpleNamespace(etag="tag", size=10)], tmp_path).run(wait_for_other_rank)
    assert [amount for amount in amounts if amount] == [3, 7]


def test_ctrl_c_stops_a_download_at_its_next_bytes(monkeypatch, tmp_path):
    finished = []

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def download(bar):
        for _ in range(10**7):
            bar().update(1)
        finished.append(True)

    monkeypatch.setattr("snugllm.checkpoint.downloads.wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Download([], tmp_path).run(download)
    assert not finished


def test_download_dir_holds_every_file_and_the_programs_cache_stays_as_it_was(hub, tmp_path):
    with LLM(MODEL, device="cpu", max_model_len=64, download_dir=tmp_path / "other") as llm:
        assert llm.get_tokenizer().encode("a")
    assert list(tmp_path.glob("other/*/snapshots/*/*.safetensors"))
    assert not list(tmp_path.glob("cache/models*"))
    assert constants.HF_HUB_CACHE == os.environ["HF_HUB_CACHE"] == str(tmp_path / "cache")
