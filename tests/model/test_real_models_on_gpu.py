"""granite's published weights, on a GPU, against transformers."""

import math
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugllm import LLM, SamplingParams
from tests.support.checkpoints import GRANITE, greedy_cases
from tests.support.parity import generate

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

WINDOW = 512
LIMITS = {"max_model_len": 608, "kv_cache_tokens": 8192, "max_num_seqs": 16, "max_num_batched_tokens": 1024}


def test_greedy_answers_in_float32_are_transformers_alone_and_together():
    prompts = [case["prompt_token_ids"] for case in greedy_cases(GRANITE)]
    expected = [case["token_ids"] for case in greedy_cases(GRANITE)]
    greedy = SamplingParams(temperature=0, max_tokens=32)
    with LLM(GRANITE, device="cuda", dtype="float32", enable_prefix_caching=False, **LIMITS) as llm:
        assert [generate(llm, [prompt], greedy)[0] for prompt in prompts] == expected
        assert generate(llm, prompts, greedy) == expected


def test_perplexity_in_bfloat16_is_within_a_fifth_of_a_percent_of_transformers_in_float32():
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode(text, verbose=False)
    windows = [tokens[start : start + WINDOW] for start in range(0, 32 * WINDOW, WINDOW)]

    with LLM(GRANITE, device="cuda", dtype="bfloat16", **LIMITS) as llm:
        prompts = [{"prompt_token_ids": window} for window in windows]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = statistics.fmean(
        -scores[token].logprob
        for result in results
        for token, scores in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    )

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).cuda()
    with torch.inference_mode():
        theirs = statistics.fmean(float(model(row, labels=row).loss) for row in torch.tensor(windows).cuda().split(1))
    print(f"Perplexity {math.exp(ours):.4f}, and transformers' {math.exp(theirs):.4f}")
    assert math.exp(ours) == pytest.approx(math.exp(theirs), rel=0.002)
