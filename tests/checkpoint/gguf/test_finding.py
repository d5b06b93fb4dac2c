"""The ways to name a model in GGUF, on disk and on a Hub of the tests' own."""

import shutil

import pytest

from snugllm import LLM, BadInputError, SamplingParams, SnugError
from snugllm.checkpoint.gguf.naming import choose_in_repository
from snugllm.checkpoint.source import GgufSource, find_model
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from tests.support.checkpoints import changed, save_random
from tests.support.gguf_files import save_gguf
from tests.support.hub import MODEL, running_hub

OPTIONS = {"device": "cpu", "max_model_len": 64}
PUBLISHED = [
    "README.md",
    "mmproj-F16.gguf",
    "mtp-M-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "M-BF16.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-UD-Q2_K_XL.gguf",
    "A-UD-Q4_K_M.gguf",
    "M-Q4_K_M.gguf",
    "M.i1-iq1_s.gguf",
    "Q6_K/M-Q6_K-00002-of-00002.gguf",
    "Q6_K/M-Q6_K-00001-of-00002.gguf",
    "M-Q5_0-00001-of-00002.gguf",
    "M-Q5_0.gguf",
    "M-1B-Q4_0.gguf",
    "M-8B-Q4_0.gguf",
]


def answer(model, **options):
    with LLM(model, **OPTIONS, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
        (result,) = llm.chat([{"role": "user", "content": "Hi"}], params)
    return result.prompt_token_ids, result.outputs[0].token_ids


@pytest.fixture(scope="module")
def expected(original):
    return answer(original)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def repository(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    save_gguf(original, folder / "F32" / "model-F32.gguf", part_tensors=20)
    for name in ("model-Q8_0.gguf", "model-UD-Q4_K_XL.gguf", "mmproj-F32.gguf"):
        (folder / name).write_bytes(b"never read")
    return folder


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        ("q2_k", "M-Q2_K.gguf"),
        ("Q2_K_XL", "M-UD-Q2_K_XL.gguf"),
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "A-UD-Q4_K_M.gguf"),
        ("IQ1_S", "M.i1-iq1_s.gguf"),
        ("Q6_K", "Q6_K/M-Q6_K-00001-of-00002.gguf"),
        ("Q5_0", "M-Q5_0.gguf"),
        ("8B-Q4_0", "M-8B-Q4_0.gguf"),
        ("M-1B-Q4_0.gguf", "M-1B-Q4_0.gguf"),
    ],
)
def test_a_quantisation_is_a_whole_word_of_a_models_path(quant, file):
    assert choose_in_repository("a/b", quant, PUBLISHED) == file


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q4", ".*", "Q4_0", ""])
def test_a_quantisation_that_names_no_one_model_lists_some_that_do(quant):
    with pytest.raises(BadInputError, match="M-8B-Q4_0") as refusal:
        choose_in_repository("a/b", quant, PUBLISHED)
    offered = str(refusal.value).rpartition(": ")[2].removesuffix(".").split(", ")
    assert len({choose_in_repository("a/b", each, PUBLISHED) for each in offered}) == (2 if quant == "Q4_0" else 11)


@pytest.mark.parametrize(
    "name", ["Q8_0/model.gguf", "MODEL.GGUF", "model-imatrix-Q8_0.gguf", "model.IQ4_XS-imatrix.gguf"]
)
def test_a_folders_model_is_found_as_people_name_and_download_it(original, tmp_path, name):
    stem, suffix = name.rsplit(".", 1)
    save_gguf(original, tmp_path / f"{stem}.gguf", part_tensors=20)
    parts = sorted(part.rename(part.with_suffix(f".{suffix}")) for part in list(tmp_path.rglob("*.gguf")))
    for companion in ("._model.gguf", "imatrix_unsloth.gguf", "config.json"):
        (tmp_path / companion).write_bytes(b"never read")
    assert find_model(str(tmp_path)).names() == [str(part.relative_to(tmp_path)) for part in parts]


def test_a_model_on_disk_is_any_of_its_parts_or_its_folder(original, converted, expected, tmp_path):
    first = save_gguf(original, tmp_path / "model.gguf", part_tensors=20)
    parts = sorted(path.name for path in tmp_path.iterdir())
    for companion in ("mmproj-F16.gguf", "config.json"):
        (tmp_path / companion).write_bytes(b"never read")
    for name in (first, tmp_path / parts[1], tmp_path):
        assert find_model(str(name)).names() == parts
    assert answer(tmp_path) == answer(shutil.copy(converted, tmp_path / "sha256-0123")) == expected
    shutil.copy(converted, tmp_path)
    with pytest.raises(BadInputError, match=f"several models.*{first.name}, {converted.name}"):
        find_model(str(tmp_path))
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    assert not isinstance(find_model(str(tmp_path)), GgufSource)


def test_only_the_quantisation_that_is_named_is_fetched_and_it_then_needs_no_hub(
    hub, repository, expected, monkeypatch
):
    hub.commit(repository)
    assert answer(f"{MODEL}:f32") == expected
    assert sorted(hub.downloads) == ["F32/model-F32-00001-of-00002.gguf", "F32/model-F32-00002-of-00002.gguf"]
    with pytest.raises(BadInputError, match=r"no quantisation Q5_K_M\. It has: F32, Q8_0, UD-Q4_K_XL\."):
        find_model(f"{MODEL}:Q5_K_M")
    with pytest.raises(BadInputError, match=f"{MODEL}:QUANT, of these: F32, Q8_0"):
        find_model(MODEL)
    hub.failing = ""
    assert find_model(f"{MODEL}:F32").model.is_on_disk
    go_offline(monkeypatch)
    assert answer(f"{MODEL}:F32") == expected
    with pytest.raises(SnugError, match=r"model-Q8_0\.gguf.*HF_HUB_OFFLINE"):
        answer(f"{MODEL}:Q8_0")


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_with_one_model_needs_no_quantisation(hub, original, converted, tmp_path, monkeypatch, has_config):
    folder = shutil.copytree(converted.parent, tmp_path / "repository")
    if has_config:
        shutil.copy(original / "config.json", folder)
    hub.commit(folder)
    source = find_model(MODEL)
    source.download(source.names())
    go_offline(monkeypatch)
    assert find_model(MODEL).file(converted.name).read_bytes() == converted.read_bytes()


def test_a_revision_chooses_the_commit(hub, repository, original, monkeypatch):
    commit = hub.commit(repository, ref="v1")
    hub.commit(original)
    assert find_model(f"{MODEL}:F32", "v1").revision == find_model(f"{MODEL}:F32", commit).revision == commit
    with pytest.raises(BadInputError, match="no model in GGUF"):
        find_model(f"{MODEL}:F32")
    for unknown in ("v2", "0" * 40):
        with pytest.raises(BadInputError, match=f"no commit, branch or tag '{unknown}'"):
            find_model(f"{MODEL}:F32", unknown)
    with pytest.raises(BadInputError, match="neither a folder nor a model"):
        find_model("snug-tests/absent:F32")
    go_offline(monkeypatch)
    assert find_model(f"{MODEL}:F32", "v1").revision == commit


def test_a_plan_fetches_only_headers_and_checks_all_of_them(hub, tmp_path):
    folder = save_random(changed("llama", intermediate_size=4096), tmp_path / "original")
    file = save_gguf(folder, tmp_path / "repository" / "model-F32.gguf")
    options = Options(**OPTIONS, skip_tokenizer_init=True)
    on_disk = Startup(file, options).review()
    hub.commit(file.parent)
    plan = Startup(f"{MODEL}:F32", options).review()
    assert (plan.model, plan.warnings) == (on_disk.model, on_disk.warnings)
    assert not hub.downloads
    assert hub.ranged_bytes < file.stat().st_size / 50

    hub.honours_ranges = False
    assert Startup(f"{MODEL}:F32", options).plan.model == on_disk.model
    hub.failing = "resolve"
    with pytest.raises(SnugError, match=r"Cannot fetch model-F32\.gguf.*503"):
        Startup(f"{MODEL}:F32", options)
    hub.failing = "(?!)"
    file.write_bytes(file.read_bytes()[:-100])
    hub.commit(file.parent)
    with pytest.raises(BadInputError, match=rf"{MODEL}/model-F32\.gguf is truncated"):
        Startup(f"{MODEL}:F32", options)
