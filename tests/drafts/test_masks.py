"""Grammars and restrictions hold at each of a row's positions, so they neither change an answer nor end its drafts."""

import itertools

import pytest

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm.engine.grammars import masks
from tests.support.drafters import drafting
from tests.support.tokenisers import save_talker

LIMITS = {"max_model_len": 256, "kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 64}
PROMPT = [{"role": "user", "content": "xyxyxxyy xxxxxx abcabcabc"}]


def likes(letters):
    return {ord(letter): 30.0 for letter in letters}


CASES = {
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="(abc){6}[xy]{9}(abc){3}"), "frequency_penalty": 1},
    "allowed": {"allowed_token_ids": [ord("x"), ord("y")], "bad_words": ["xxx", "yxy"]},
    "budget": {"logit_bias": likes("x"), "thinking_token_budget": 13},
    "stop": {"logit_bias": likes("xy"), "stop": "yyxxy", "min_tokens": 9},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def plain(folder):
    with LLM(folder, device="cpu", **LIMITS) as loaded:
        yield loaded


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(folder, request):
    with drafting(folder, {"method": "ngram"}, device=request.param, skip_tokenizer_init=False, **LIMITS) as loaded:
        yield loaded


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No mask is late by chance."""
    monkeypatch.setattr(masks, "_PATIENCE", 30)


def texts(llm, cases):
    params = [SamplingParams(seed=seed, max_tokens=60, **CASES[case]) for seed, case in enumerate(cases)]
    results = llm.chat([PROMPT] * len(cases), params, chat_template_kwargs={"enable_thinking": "budget" in cases})
    return [(result.outputs[0].text, result.outputs[0].finish_reason) for result in results]


@pytest.mark.parametrize("case", CASES)
def test_drafts_are_accepted_under_a_mask(llm, plain, case):
    before = llm.counters.accepted_tokens
    assert texts(llm, [case] * 2) == texts(plain, [case] * 2)
    assert llm.counters.accepted_tokens > before


def test_a_late_mask_accepts_no_draft_and_changes_nothing(llm, plain, monkeypatch):
    grammars = llm.engine.grammars
    collect = grammars.collect
    is_late = itertools.cycle([True, False, False])
    monkeypatch.setattr(grammars, "collect", lambda *given: {} if next(is_late) else collect(*given))
    cases = ["grammar", "stop", "allowed", "grammar"]
    assert texts(llm, cases) == texts(plain, cases)
