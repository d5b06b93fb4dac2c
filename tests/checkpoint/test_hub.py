"""Models on a Hub of the tests' own."""

import json
import shutil
import subprocess

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError, SamplingParams, SnugError
from snugllm.checkpoint.source import find_model
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from tests.support.checkpoints import SMALL, save_random
from tests.support.hub import MODEL, running_hub
from tests.support.server import SNUG
from tests.support.tokenisers import TEMPLATE, save_talker, save_tokeniser

OPTIONS = {"device": "cpu", "max_model_len": 64}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models that differ in their weights, their template and the length of their answers."""
    first = save_talker(tmp_path_factory.mktemp("first"))
    second = shutil.copytree(first, tmp_path_factory.mktemp("second"), dirs_exist_ok=True)
    save_tokeniser(second, "Second" + TEMPLATE)
    weights = load_file(first / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, second / "model.safetensors")
    for folder, length in ((first, 3), (second, 5)):
        (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": length}))
    return first, second


@pytest.fixture(scope="module")
def answers(versions):
    return [answer(folder) for folder in versions]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def answer(model, **options):
    with LLM(model, **OPTIONS, **options) as llm:
        (result,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, ignore_eos=True))
    return result.prompt_token_ids, result.outputs[0].token_ids


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_every_file_comes_from_one_commit_although_the_branch_moves(hub, versions, answers):
    later = hub.commit(versions[1])
    hub.commit(versions[0])
    hub.after_download = lambda: hub.refs.update(main=later)
    assert answer(MODEL) == answers[0]
    assert answer(MODEL) == answers[1] != answers[0]


def test_a_revision_is_a_commit_a_branch_or_a_tag(hub, versions, answers, monkeypatch):
    commit = hub.commit(versions[0], ref="v1")
    hub.commit(versions[1])
    assert find_model(MODEL, "v1").revision == commit
    assert answer(MODEL, revision="v1") == answer(MODEL, revision=commit) == answers[0]
    with pytest.raises(BadInputError, match=r"no commit, branch or tag 'v2'.*--revision"):
        find_model(MODEL, "v2")
    with pytest.raises(BadInputError, match="Leave out --revision"):
        find_model(str(versions[0]), "v1")
    go_offline(monkeypatch)
    assert answer(MODEL, revision="v1") == answers[0]


@pytest.mark.parametrize("lists_fail", [False, True], ids=["listed", "unlisted"])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_a_503_is_never_taken_for_the_absence_of_a_file(hub, versions, name, lists_fail):
    hub.commit(versions[0])
    hub.failing = f"{name}|/api/" if lists_fail else name
    with pytest.raises(SnugError, match=f"Cannot fetch {name}.*503"):
        answer(MODEL)
    assert "model.safetensors" not in hub.downloads


def test_a_cached_model_starts_while_the_hub_is_down_and_a_partly_cached_one_does_not(
    hub, versions, answers, tmp_path, monkeypatch
):
    hub.commit(versions[0])
    answer(MODEL)
    hub.failing = ""
    assert answer(MODEL) == answers[0]
    next(tmp_path.glob("cache/*/snapshots/*/generation_config.json")).unlink()
    with pytest.raises(SnugError, match=r"Cannot fetch generation_config\.json.*503"):
        answer(MODEL)
    go_offline(monkeypatch)
    with pytest.raises(SnugError, match=r"Cannot fetch generation_config\.json.*HF_HUB_OFFLINE"):
        answer(MODEL)


def test_a_cache_that_was_filled_file_by_file_serves_offline(hub, versions, answers, monkeypatch):
    hub.commit(versions[0])
    for path in versions[0].iterdir():
        hf_hub_download(MODEL, path.name)
    go_offline(monkeypatch)
    assert answer(MODEL) == answers[0]


def test_a_plan_fetches_no_weights_and_still_checks_their_names(hub, tmp_path, monkeypatch):
    folder = save_tokeniser(save_random(SMALL["llama"], tmp_path / "model", max_shard_size="40KB"))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = max(index["weight_map"].values())
    hub.commit(folder)
    assert "not their shapes" in Startup(MODEL, Options(**OPTIONS)).review().warnings[-1]
    with pytest.raises(BadInputError, match=r"needs the tensor model\.layers\.2\."):
        Startup(MODEL, Options(**OPTIONS, hf_overrides={"num_hidden_layers": 3})).review()
    (folder / shard).unlink()
    hub.commit(folder)
    with pytest.raises(BadInputError, match=f"missing 1 of .* first {shard}"):
        Startup(MODEL, Options(**OPTIONS)).review()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_an_offline_plan_needs_only_the_config(hub, versions, monkeypatch):
    hub.commit(versions[0])
    find_model(MODEL).generation_config()
    go_offline(monkeypatch)
    notes = " ".join(Startup(MODEL, Options(**OPTIONS)).review().warnings)
    assert "tensors are unchecked" in notes
    assert "offline cache lacks" in notes


def test_a_head_that_may_differ_is_planned_for_until_it_can_be_compared(hub, tmp_path):
    folder = save_random(SMALL["qwen3"], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = torch.clone(weights["model.embed_tokens.weight"])
    save_file(weights, folder / "model.safetensors")
    hub.commit(folder)
    for is_tied in (False, True):
        with LLM(MODEL, skip_tokenizer_init=True, **OPTIONS) as llm:
            assert llm.plan.model.tied_embeddings == is_tied


def test_a_server_refuses_a_bad_template_before_it_downloads_weights(hub, versions, tmp_path):
    hub.commit(versions[0])
    command = [*SNUG, "serve", MODEL, "--device", "cpu", "--port", "0", "--chat-template", "{{ 'Not found' }}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "--chat-template" in done.stderr
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))
