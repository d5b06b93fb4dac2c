"""Restrictions hold where steps replay graphs, and where they cross ranks. Biases say what the model wants to write."""

import re
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from tests.support.tokenisers import END, save_talker

LIMITS = {"max_model_len": 128, "kv_cache_tokens": 512, "max_num_seqs": 8, "max_num_batched_tokens": 24}
GREEDY = SamplingParams(temperature=0, max_tokens=16)
QUESTION = [{"role": "user", "content": "Hi"}]
THINKS = {"enable_thinking": True}
PLACEMENTS = [
    pytest.param({"device": "cpu", "tensor_parallel_size": 2}, id="two-cpu-ranks", marks=pytest.mark.slow),
    pytest.param({"device": "cuda"}, id="gpu", marks=pytest.mark.gpu),
    pytest.param(
        {"device": "cuda", "tensor_parallel_size": 2, "ranks_per_gpu": 2}, id="two-gpu-ranks", marks=pytest.mark.gpu
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module", params=PLACEMENTS)
def llm(folder, request):
    with LLM(folder, **request.param, **LIMITS) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def token(folder):
    return AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids


def liking(token, *texts, **fields):
    """Return parameters under which the model writes the first of these tokens that it may."""
    return replace(GREEDY, logit_bias={token(text): 100 - 20 * rank for rank, text in enumerate(texts)}, **fields)


def test_each_request_of_a_step_keeps_its_own_restriction(llm, token):
    cases = [
        (liking(token, END, "x", min_tokens=5), "xxxxx"),
        (liking(token, "x"), "x" * 16),
        (liking(token, "q", "x", "y", bad_words=["q", "xxx"]), "xxy" * 5 + "x"),
        (liking(token, "x", "y", allowed_token_ids=[token("y"), token("z")]), "y" * 16),
        (liking(token, END, min_tokens=4, structured_outputs=StructuredOutputsParams(regex="x{1,6}")), "xxxx"),
    ]
    prompts = ["Hi" * (1 + 5 * index) for index in range(len(cases))]  # Some decode while others are prefilled.
    results = llm.generate(prompts, [params for params, _ in cases])
    assert [result.outputs[0].text for result in results] == [text for _, text in cases]


def test_each_reasoning_is_closed_at_its_own_budget(llm, token):
    budgets = [0, 1, 5]
    params = [liking(token, "x", thinking_token_budget=budget) for budget in budgets]
    results = llm.chat([QUESTION] * len(budgets), params, chat_template_kwargs=THINKS)
    texts = [result.outputs[0].text for result in results]
    assert texts == ["x" * budget + "</think>" + "x" * (15 - budget) for budget in budgets]


def test_sampled_answers_keep_their_restrictions(llm, token):
    allowed = [token("x"), token("y"), token(END)]
    params = SamplingParams(
        seed=1, n=4, max_tokens=30, min_tokens=20, allowed_token_ids=allowed, bad_words=["xx", "yyy"]
    )
    texts = [output.text for output in llm.generate("Hi", params)[0].outputs]
    assert len(set(texts)) > 1
    for text in texts:
        assert re.fullmatch("[xy]{20,}", text)
        assert not re.search("xx|yyy", text)
