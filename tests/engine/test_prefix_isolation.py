"""Salts, and the prefix cache's off switch, through the Python API."""

import pytest

from snugllm import LLM, BadInputError, SamplingParams

PROMPT = list(range(40))
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
SETTINGS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True}


def test_only_requests_with_the_same_salt_share_pages(small_moe):
    def cached(**salt):
        return llm.generate({"prompt_token_ids": PROMPT, **salt}, GREEDY)[0].num_cached_tokens

    with LLM(small_moe, **SETTINGS) as llm:
        assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
        assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [32, 32, 32]
        with pytest.raises(BadInputError, match="cache_salt"):
            cached(cache_salt="")


def test_without_prefix_caching_nothing_is_shared_and_answers_are_the_same(small_moe):
    prompts = [{"prompt_token_ids": PROMPT}] * 3
    with LLM(small_moe, **SETTINGS) as llm:
        expected = llm.generate(prompts, GREEDY)
    with LLM(small_moe, **SETTINGS, enable_prefix_caching=False, max_model_len=80, kv_cache_tokens=160) as llm:
        for _ in range(2):
            assert [each.outputs for each in llm.generate(prompts, GREEDY)] == [each.outputs for each in expected]
        assert llm.counters.cached_tokens == 0
        assert llm.counters.preemptions > 0
