from collections import defaultdict

import pytest
import torch

from snugllm import LLM, SamplingParams
from tests.support.parity import assert_matches, generate, random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(small_moe):
    limits = {"max_model_len": 80, "kv_cache_tokens": 112, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    with LLM(small_moe, device="cpu", dtype="float32", skip_tokenizer_init=True, **limits) as llm:
        yield llm


def watched(llm, prompts, params):
    """Return the results, and what was reported under each request's id."""
    reports = defaultdict(list)
    with llm.watch_logits(lambda request_id, position, logits: reports[request_id].append((position, logits))):
        return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params), reports


def test_each_token_of_each_answer_has_transformers_logits_despite_chunks_preemption_and_a_bias(llm, small_moe):
    params = SamplingParams(n=2, seed=0, max_tokens=30, ignore_eos=True, logit_bias={5: 3}, presence_penalty=1)
    preemptions = llm.counters.preemptions
    results, reports = watched(llm, random_prompts([1, 20, 41], 211), params)
    assert llm.counters.preemptions > preemptions
    assert len(reports) == 6
    prompts = []
    answers = []
    rows = []
    for result in results:
        start = len(result.prompt_token_ids)
        for output in result.outputs:
            assert [position for position, _ in reports[output.request_id]] == list(range(start, start + 30))
            prompts.append(result.prompt_token_ids)
            answers.append(output.token_ids)
            rows += [logits for _, logits in reports[output.request_id]]
    assert {(row.dtype, row.shape) for row in rows} == {(torch.float32, (211,))}
    assert_matches(small_moe, "float32", prompts, answers, torch.stack(rows))


def test_nothing_is_reported_past_a_stop_token(llm):
    (answer,) = generate(llm, [[1, 2, 3]], GREEDY)
    (result,), reports = watched(llm, [[1, 2, 3]], SamplingParams(temperature=0, stop_token_ids=answer[:1]))
    ((position, logits),) = reports[result.outputs[0].request_id]
    assert (position, logits.argmax()) == (3, answer[0])


def test_watches_nest_and_end_with_their_blocks(llm):
    outer = []
    with llm.watch_logits(lambda *report: outer.append(report)):
        _, inner = watched(llm, [[1]], GREEDY)
        generate(llm, [[2]], GREEDY)
    generate(llm, [[3]], GREEDY)
    assert [len(reports) for reports in inner.values()] == [12]
    assert len(outer) == 24
    assert llm.engine.runner.on_logits is None


def test_a_callbacks_error_ends_the_call_and_leaves_the_llm_usable(llm):
    expected = generate(llm, [[4, 5]], GREEDY)
    with pytest.raises(ZeroDivisionError), llm.watch_logits(lambda *_: 1 / 0):
        generate(llm, [[4, 5]], GREEDY)
    assert generate(llm, [[4, 5]], GREEDY) == expected
