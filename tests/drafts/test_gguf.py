"""The layer for multi-token prediction gives the same drafts from a GGUF file as from its checkpoint."""

import pytest

from snugllm import LLM, BadInputError, SnugError
from tests.checkpoint.gguf import test_architectures
from tests.checkpoint.test_downloads import set_free_space
from tests.support import gguf_sources, llama_cpp, newest
from tests.support.checkpoints import SMALL
from tests.support.drafters import LIMITS, add_mtp, drafting, first_drafts, save_pair
from tests.support.gguf_files import put_back, save_gguf
from tests.support.hub import MODEL, running_hub
from tests.support.parity import random_prompts

_YARN = SMALL["deepseek_v32"].rope_parameters | {"mscale": 1.0, "mscale_all_dim": 1.0}
CHANGES = {
    "glm4_moe": {},
    "glm_moe_dsa": {},
    "qwen3_5_moe": {},
    "deepseek_v32": {"rope_parameters": _YARN, "scoring_func": "sigmoid"},
}


def drafts_of(model, drafter):
    with drafting(model, drafter, device="cpu", dtype="float32") as llm:
        return [first_drafts(llm, context) for context in random_prompts([2, 9, 30, 31], 211)]


@pytest.mark.parametrize("family", ["glm4_moe", "glm_moe_dsa", "qwen3_5_moe"])
def test_the_models_file_holds_the_layer(family, tmp_path):
    drafter = save_pair("mtp", family, tmp_path, vocab=211)
    assert drafts_of(save_gguf(tmp_path, tmp_path / "gguf" / "model.gguf"), drafter) == drafts_of(tmp_path, drafter)


def test_a_drafter_in_parts_is_fetched_only_if_the_disk_has_room_for_all(tmp_path, monkeypatch):
    drafter = save_pair("mtp", "glm4_moe", tmp_path, vocab=211) | {"model": MODEL}
    repository = save_gguf(tmp_path, tmp_path / "repository" / "model.gguf", part_tensors=20).parent
    sizes = [part.stat().st_size for part in repository.iterdir()]
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(repository)
        with monkeypatch.context() as patch:
            set_free_space(patch, sum(sizes) - 1)
            with pytest.raises(SnugError, match="on the disk"):
                drafts_of(tmp_path, drafter)
        assert drafts_of(tmp_path, drafter) == drafts_of(tmp_path, drafter | {"model": None})


@llama_cpp.needed
@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v32", "glm_moe_dsa"])
def test_llama_cpps_converter_writes_it_with_the_model_or_apart(family, tmp_path):
    drafter = save_pair("mtp", family, tmp_path, vocab=211, **CHANGES[family])
    expected = drafts_of(tmp_path, drafter)
    assert drafts_of(llama_cpp.convert(tmp_path, tmp_path / "whole.gguf"), drafter) == expected
    model = llama_cpp.convert(tmp_path, tmp_path / "model.gguf", "--no-mtp")
    with pytest.raises(BadInputError, match="no layer for multi-token prediction"):
        LLM(model, speculative_config=drafter, device="cpu", **LIMITS)
    apart = llama_cpp.convert(tmp_path, tmp_path / "mtp-model.gguf", "--mtp")
    assert drafts_of(model, drafter | {"model": str(apart)}) == expected


def save_with_streams(folder, family, **changes):
    """Return a checkpoint whose rows are whole blocks, with its layer for multi-token prediction."""
    if family == "glm5_next":
        changes["index_share_for_mtp_iteration"] = True  # as published, which a file cannot say
    folder, _ = test_architectures.save(folder, family, test_architectures.IN_BLOCKS[family] | changes)
    return folder, add_mtp(folder)


def only_mtp(_, tensors):
    for name in [name for name in tensors if name.startswith(("blk.0.", "blk.1.", "blk.2."))]:
        del tensors[name]


@pytest.mark.parametrize("family", ["glm5_next", "qwen4_exp"])
def test_a_quantised_file_of_several_streams_holds_the_layer(family, tmp_path):
    folder, drafter = save_with_streams(tmp_path, family)
    file = save_gguf(folder, tmp_path / "model.gguf", type_of=test_architectures.any_type)
    assert drafts_of(file, drafter) == drafts_of(folder, drafter)


@pytest.mark.parametrize(
    ("family", "hidden"),
    [("deepseek_v4", 64), ("deepseek_v4", 48), ("qwen4_exp", 64)],
    ids=["deepseek-v4", "a-block-straddles-the-projections", "qwen"],
)
def test_a_file_of_several_streams_may_hold_only_the_layer(family, hidden, tmp_path):
    folder, drafter = save_with_streams(tmp_path, family, hidden_size=hidden)
    file = save_gguf(
        folder, tmp_path / "mtp.gguf", type_of=lambda name: "Q4_0" if "eh_proj" in name else "F32", edit=only_mtp
    )
    assert drafts_of(folder, drafter | {"model": str(file)}) == drafts_of(folder, drafter)
    with pytest.raises(BadInputError, match="only the layers for multi-token prediction"):
        LLM(file, device="cpu", **LIMITS)


@llama_cpp.needed
@pytest.mark.parametrize("family", newest.MAKERS)
def test_llama_cpps_converter_writes_the_layer_of_several_streams(family, tmp_path):
    folder, drafter = save_with_streams(tmp_path, family)
    published = gguf_sources.as_published(folder, tmp_path / "published")
    model = llama_cpp.convert(published, tmp_path / "model.gguf")
    apart = llama_cpp.convert(published, tmp_path / "mtp-model.gguf", "--mtp")
    if family == "deepseek_v4":  # Its layer is only ever written apart, and partly rounded.
        both = llama_cpp.read_tensors(model) | llama_cpp.read_tensors(apart)
        put_back(folder, {name: tensor for name, tensor in both.items() if "_exps" in name or "eh_proj" in name})
    expected = drafts_of(folder, drafter)
    assert drafts_of(model, drafter | {"model": str(apart)}) == expected
    if family == "deepseek_v4":
        with pytest.raises(BadInputError, match="no layer for multi-token prediction"):
            LLM(model, speculative_config=drafter, device="cpu", **LIMITS)
    else:
        assert drafts_of(model, drafter) == expected
