"""The layer for multi-token prediction gives the same drafts from a GGUF file as from its checkpoint."""

import pytest

from snugllm import LLM, BadInputError
from tests.support import llama_cpp
from tests.support.checkpoints import SMALL
from tests.support.drafters import LIMITS, drafting, first_drafts, save_pair
from tests.support.gguf_files import save_gguf
from tests.support.parity import random_prompts

_YARN = SMALL["deepseek_v32"].rope_parameters | {"mscale": 1.0, "mscale_all_dim": 1.0}
CHANGES = {
    "glm4_moe": {},
    "glm_moe_dsa": {},
    "qwen3_5_moe": {},
    "deepseek_v32": {"rope_parameters": _YARN, "scoring_func": "sigmoid"},
}


def drafts_of(model, drafter):
    with drafting(model, drafter, device="cpu") as llm:
        return [first_drafts(llm, context) for context in random_prompts([2, 9, 30, 31], 211)]


@pytest.mark.parametrize("family", ["glm4_moe", "glm_moe_dsa", "qwen3_5_moe"])
def test_the_models_file_holds_the_layer(family, tmp_path):
    drafter = save_pair("mtp", family, tmp_path, vocab=211)
    assert drafts_of(save_gguf(tmp_path, tmp_path / "gguf" / "model.gguf"), drafter) == drafts_of(tmp_path, drafter)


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
