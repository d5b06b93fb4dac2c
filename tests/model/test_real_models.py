"""Published weights against transformers' greedy answers, by every path that a token can take."""

import pytest

from snugllm import LLM, SamplingParams
from tests.support.checkpoints import GRANITE, SMOLLM2, greedy_cases
from tests.support.parity import generate

pytestmark = pytest.mark.hub

# `make test` takes granite through the paths together, and `make test-granite` through each alone.
both = pytest.mark.parametrize(
    "model", [SMOLLM2, pytest.param(GRANITE, marks=pytest.mark.granite)], ids=["smollm2", "granite"]
)

GREEDY = SamplingParams(temperature=0, max_tokens=32)
NEAR_TIE = 0.25  # two steps of bfloat16 at the size of these models' top logits, 16 to 32


def column(model, name):
    return [case[name] for case in greedy_cases(model)]


def load(model, dtype="float32", **options):
    return LLM(model, **{"device": "cpu", "dtype": dtype, "max_model_len": 608, "kv_cache_tokens": 2048} | options)


def test_granite_batched_in_chunks_and_preempted_onto_its_cached_prefix():
    prompts, expected = column(GRANITE, "prompt_token_ids")[:3], column(GRANITE, "token_ids")[:3]
    with load(GRANITE, max_model_len=96, kv_cache_tokens=160, max_num_batched_tokens=19) as llm:
        assert generate(llm, prompts, GREEDY) == expected
        assert llm.counters.preemptions > 0


@both
def test_alone_and_then_from_the_prefix_cache(model):
    prompts, expected = column(model, "prompt_token_ids"), column(model, "token_ids")
    with load(model, max_num_seqs=1) as llm:
        assert generate(llm, prompts, GREEDY) == expected
        before = llm.counters.cached_tokens
        # Going on from the middle of each answer also reuses pages that decoding wrote.
        longer = [prompt + answer[:24] for prompt, answer in zip(prompts, expected, strict=True)]
        assert generate(llm, longer, SamplingParams(temperature=0, max_tokens=8)) == [a[24:] for a in expected]
        assert llm.counters.cached_tokens - before == sum((len(prompt) - 1) // 16 * 16 for prompt in longer)


@both
def test_batched_through_the_chat_template_and_then_from_the_prefix_cache(model):
    with load(model, max_num_batched_tokens=1024) as llm:
        for _ in range(2):
            results = llm.chat(column(model, "messages"), GREEDY)
            assert [result.prompt_token_ids for result in results] == column(model, "prompt_token_ids")
            assert [result.outputs[0].token_ids for result in results] == column(model, "token_ids")
            assert [result.outputs[0].text for result in results] == column(model, "text")
        assert llm.counters.steps == 2 * 32
        assert all(result.num_cached_tokens >= len(result.prompt_token_ids) - 16 for result in results)


@both
def test_in_small_chunks(model):
    with load(model, max_num_batched_tokens=19) as llm:
        assert generate(llm, column(model, "prompt_token_ids"), GREEDY) == column(model, "token_ids")
        assert llm.counters.steps > 32 + 500 // 19


@both
def test_with_a_pool_so_small_that_it_preempts(model):
    # The long prompt goes first and leaves room for one short one, which is then preempted.
    prompts, expected = column(model, "prompt_token_ids")[::-1], column(model, "token_ids")[::-1]
    with load(model, kv_cache_tokens=len(prompts[0]) + 75) as llm:
        assert generate(llm, prompts, GREEDY) == expected
        assert llm.counters.preemptions > 0


@both
def test_bfloat16_differs_only_at_near_ties(model):
    cases = greedy_cases(model)
    with load(model, "bfloat16") as llm:
        done = [0] * len(cases)  # After a difference, a case goes on from the expected token.
        while todo := [i for i, case in enumerate(cases) if done[i] < len(case["token_ids"])]:
            prompts = [cases[i]["prompt_token_ids"] + cases[i]["token_ids"][: done[i]] for i in todo]
            params = [SamplingParams(temperature=0, max_tokens=32 - done[i]) for i in todo]
            for i, answer in zip(todo, generate(llm, prompts, params), strict=True):
                for token in answer:
                    done[i] += 1
                    if token != cases[i]["token_ids"][done[i] - 1]:
                        assert cases[i]["gaps"][done[i] - 1] < NEAR_TIE
                        break
