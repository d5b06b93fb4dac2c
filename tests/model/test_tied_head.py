"""A config that ties the head to the embedding, beside checkpoints that say otherwise."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import assert_matches, exercise
from tests.support.writers import WRITERS, quantise

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_random(SMALL["qwen3"], tmp_path_factory.mktemp("tied"))


def with_head(tied, folder, make):
    shutil.copytree(tied, folder)
    tensors = load_file(tied / "model.safetensors")
    tensors[HEAD] = make(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def load(folder, **options):
    return LLM(folder, device="cpu", skip_tokenizer_init=True, max_model_len=256, **options)


def last_row_differs(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1] *= -1
    return head


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda tensors: tensors[EMBEDDING].flip(0), 1),
        (last_row_differs, 1),
        (lambda tensors: tensors[EMBEDDING].clone(), 0),
        (lambda tensors: tensors.pop(EMBEDDING), 0),
    ],
    ids=["different", "last-row", "equal", "no-embedding"],
)
def test_a_stored_head_is_used_as_in_transformers_and_counted_if_it_differs(tied, tmp_path, make, copies):
    folder = with_head(tied, tmp_path / "model", make)
    with load(tied) as alone, load(folder) as llm:
        assert_matches(folder, "float32", *exercise(llm, [20], new_tokens=2))
        extra = llm.plan.device.items["weights"] - alone.plan.device.items["weights"]
    assert extra == pytest.approx(copies * 211 * 50 * 4, abs=1024)


def test_a_quantised_head_is_the_models_own(tied, tmp_path):
    original = with_head(tied, tmp_path / "original", lambda tensors: tensors[EMBEDDING].flip(0))
    folder = quantise(original, tmp_path / "int4", WRITERS["int4-channel"](), "lm_head")
    with load(folder) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [20], new_tokens=2))


def test_a_head_that_is_neither_tied_nor_stored_is_named(tied):
    with pytest.raises(BadInputError, match=f"needs the tensor {HEAD}"):
        load(tied, hf_overrides={"tie_word_embeddings": False})
