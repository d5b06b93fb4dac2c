"""With any drafter, answers are those of plain decoding, and logits are transformers'."""

import statistics
from dataclasses import replace

import pytest

from snugllm import LLM, SamplingParams
from snugllm.spec.placement import Offload
from tests.support import newest
from tests.support.checkpoints import GRANITE, SMOLLM2, greedy_cases
from tests.support.drafters import (
    FEW_WORDS,
    LIMITS,
    assert_both_at_every_position,
    draft_in_turn,
    drafting,
    first_drafts,
    noting_drafts,
    save_pair,
    save_real_width_pair,
)
from tests.support.offload import planning_with
from tests.support.parity import (
    assert_matches,
    exercise,
    generate,
    generate_with_logits,
    random_prompts,
    relative_error,
)

DEVICES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda", "gpu_memory": "6GiB", "kv_cache_tokens": 4096}, id="gpu", marks=pytest.mark.gpu),
]
CASES = [
    *(("ngram", family) for family in ("granitemoe", "gpt_oss", "qwen3_next", "kimi_k31")),
    *(("mtp", family) for family in ("deepseek_v3", "glm4_moe", "glm_moe_dsa", "qwen3_5_moe")),
    *((method, family) for method in ("ngram", "mtp") for family in newest.SMALL),
    ("eagle3", "qwen3_moe"),
    ("eagle3", "gemma4"),
    ("dflash", "qwen3_5"),
    ("dflash", "glm4_moe_lite"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "family"), CASES)
def test_answers_are_those_of_plain_decoding(method, family, device, tmp_path):
    drafter = save_pair(method, family, tmp_path)
    prompts = random_prompts([1, 9, 40, 17, 5], FEW_WORDS, seed=2)
    params = [
        SamplingParams(temperature=0, max_tokens=25),
        SamplingParams(temperature=0, max_tokens=30, frequency_penalty=0.7),
        SamplingParams(temperature=5, seed=1, max_tokens=90),
        SamplingParams(temperature=4, seed=2, max_tokens=80, top_k=2, presence_penalty=1),
        SamplingParams(temperature=5, seed=3, max_tokens=70, logit_bias={0: 1.0}),
    ]
    params = [replace(each, ignore_eos=True) for each in params]
    with LLM(tmp_path, **LIMITS | {"device": "cpu"}) as plain:
        expected = generate(plain, prompts, params)
    with drafting(tmp_path, drafter, **device) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [2, 45], new_tokens=14))
        assert generate(llm, prompts, params) == expected
        assert_both_at_every_position(llm.counters)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "family"), [("ngram", "llama"), ("mtp", "deepseek_v32"), *CASES[-4:-2], CASES[-1]])
def test_drafts_depend_on_the_context_alone(method, family, device, tmp_path):
    """However a request got there, through whatever drafts and beside whichever others, they are those of a prompt."""
    drafter = save_pair(method, family, tmp_path, vocab=5)
    prompts = random_prompts([3, 40], 5)
    with drafting(tmp_path, drafter, counts=[3, 3, 0], enable_prefix_caching=False, **device) as llm:
        with noting_drafts(llm) as rows:
            answers = generate(llm, prompts, SamplingParams(temperature=3, seed=0, max_tokens=24))
        assert llm.counters.accepted_tokens > 0
        far_from_the_end = [row for row in rows if row[1] < len(prompts[row[0]]) + 19]
        for request, length, drafts in far_from_the_end[::2]:
            assert first_drafts(llm, (prompts[request] + answers[request])[:length]) == drafts
        assert len({tuple(drafts) for *_, drafts in rows}) > 2


def test_a_row_ends_at_a_stop_a_limit_or_the_context_and_its_pages_are_cached_rightly(tmp_path):
    drafter = save_pair("mtp", "qwen3_next", tmp_path) | {"num_speculative_tokens": 7}
    prompts = random_prompts([9] * 12, FEW_WORDS)
    sampled = SamplingParams(temperature=2, seed=1, logprobs=2, prompt_logprobs=1)
    params = [replace(sampled, max_tokens=count) for count in range(1, 9)]
    params += [sampled, sampled, *(replace(sampled, min_tokens=5, stop_token_ids=[token]) for token in (0, 2))]
    limits = {"device": "cpu", "max_model_len": 48, "kv_cache_tokens": 64}

    def run(llm):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        outputs = [result.outputs[0] for result in results]
        scores = [
            row[token].logprob for each in outputs for row, token in zip(each.logprobs, each.token_ids, strict=True)
        ]
        return [(each.token_ids, each.finish_reason) for each in outputs], scores

    with LLM(tmp_path, **LIMITS | limits) as plain, drafting(tmp_path, drafter, **limits) as llm:
        expected, expected_scores = run(plain)
        answers, scores = run(llm)
        assert answers == expected
        assert scores == pytest.approx(expected_scores, abs=1e-4)
        assert llm.counters.preemptions > 0
        assert llm.counters.accepted_tokens > 10
        assert llm.counters.generated_tokens == plain.counters.generated_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_experts_in_ram_serve_the_drafter_too(device, tmp_path):
    drafter = save_pair("mtp", "deepseek_v3", tmp_path)
    accepted = []
    for offload in (None, Offload(3, 20, 30_000, follows_routing=True)):
        with planning_with(offload), drafting(tmp_path, drafter, **device) as llm:
            assert_matches(tmp_path, "float32", *exercise(llm, [2, 45], new_tokens=14))
            accepted.append(llm.counters.accepted_by_position)
    assert accepted[0] == accepted[1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "glm_moe_dsa", "qwen3_5_moe", "gpt_oss"])
def test_rows_with_drafts_have_a_prompts_logits_at_real_width(family, tmp_path):
    """The bias leaves so few tokens that lookup is often right. The median leaves out near ties between experts."""
    drafter = save_real_width_pair("ngram", family, tmp_path)
    options = {"load_format": "dummy", "dtype": "bfloat16", "enable_prefix_caching": False, "kv_cache_tokens": 8192}
    options |= {"max_num_batched_tokens": 512, "max_model_len": 2048}
    prompts = random_prompts([1500, 600, 3], 2)
    logits = {}
    with drafting(tmp_path, drafter, **options) as llm:
        with llm.watch_logits(lambda request, position, row: logits.update({(request, position): row})):
            params = SamplingParams(seed=0, max_tokens=48, ignore_eos=True, logit_bias={0: 100, 1: 100})
            answers = generate(llm, prompts, params)
        assert llm.counters.accepted_by_position[1] > 0
        errors = []
        for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            for length in range(2, 48, 5):
                _, [expected] = generate_with_logits(llm, [prompt + answer[:length]], new_tokens=1)
                errors.append(relative_error(logits[request, len(prompt) + length], expected))
    print(f"{family}: the median error is {statistics.median(errors):.4f}, and the largest {max(errors):.4f}")
    assert statistics.median(errors) < 2e-2


@pytest.mark.hub
@pytest.mark.parametrize(
    "model", [SMOLLM2, pytest.param(GRANITE, marks=pytest.mark.granite)], ids=["smollm2", "granite"]
)
def test_lookup_changes_no_answer_of_a_real_model(model):
    cases = greedy_cases(model)[:3]
    text = "The cat sat on the mat, the cat sat in a hat, the cat ran to the mill, and the cat ran up a hill."
    copying = [{"role": "user", "content": f'Copy this sentence word for word: "{text}"'}]
    limits = {"device": "cpu", "dtype": "float32", "max_model_len": 608, "skip_tokenizer_init": False}
    params = [SamplingParams(temperature=0, max_tokens=32), SamplingParams(temperature=0.7, seed=3, max_tokens=32)]
    with drafting(model, {"method": "ngram", "num_speculative_tokens": 3}, counts=[0], **limits) as llm:
        expected = [result.outputs[0].token_ids for result in llm.chat([copying] * 2, params)]
        draft_in_turn(llm.engine.scheduler, llm.plan.limits, [3])
        assert [result.outputs[0].token_ids for result in llm.chat([copying] * 2, params)] == expected
        answers = generate(llm, [case["prompt_token_ids"] for case in cases], params[0])
        assert answers == [case["token_ids"] for case in cases]
        assert_both_at_every_position(llm.counters)
