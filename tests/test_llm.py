import json
import shutil
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from snugllm import LLM, BadInputError, SamplingParams, SnugError
from tests.support.checkpoints import SMOLLM2, greedy_cases
from tests.support.parity import generate, generate_with_logits, random_prompts

PROMPTS = random_prompts([5, 20, 33, 18], 211)
GREEDY = SamplingParams(temperature=0, max_tokens=30)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def load(folder, device="cpu", **options):
    limits = {"max_model_len": 80, "kv_cache_tokens": 1024, "max_num_seqs": 4}
    return LLM(folder, device=device, skip_tokenizer_init=True, **limits | options)


def with_generation_config(folder, tmp_path, **fields):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps(fields))
    return copy


@pytest.mark.parametrize("limits", [{}, {"max_num_batched_tokens": 4}, {"kv_cache_tokens": 224}], ids=str)
def test_log_probabilities_are_transformers_whole_chunked_cached_and_preempted(small_moe, device, limits):
    prompts = random_prompts([1, 17, 150, 30], 211)
    scored = SamplingParams(seed=0, temperature=2, max_tokens=24, ignore_eos=True, logprobs=3, prompt_logprobs=0)
    with load(small_moe, device, max_model_len=200, **limits) as llm:
        generate(llm, prompts, GREEDY)  # Cached pages hold no scores, so they must be computed again.
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts * 2], [scored] * 4 + [GREEDY] * 4)
        assert (llm.counters.preemptions > 0) == ("kv_cache_tokens" in limits)
    assert all(result.prompt_logprobs is result.outputs[0].logprobs is None for result in results[4:])
    model = AutoModelForCausalLM.from_pretrained(small_moe, experts_implementation="eager")
    for result in results[:4]:
        tokens, (first, *rows) = result.prompt_token_ids + result.outputs[0].token_ids, result.prompt_logprobs
        expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).detach()
        assert first is None
        counts = [0] * len(rows) + [3] * 24
        for token, row, theirs, count in zip(
            tokens[1:], rows + result.outputs[0].logprobs, expected, counts, strict=True
        ):
            assert row.keys() == {token, *theirs.topk(count).indices.tolist()}
            assert [each.logprob for each in row.values()] == pytest.approx(theirs[list(row)].tolist(), abs=1e-4)
            assert abs(row[token].rank - 1 - (theirs > theirs[token]).sum()) <= 1  # Neighbours may nearly tie.


def test_one_role_alone_is_for_a_server(small_moe):
    with pytest.raises(BadInputError, match="Only `snug serve`"):
        load(small_moe, role="decode")


def test_a_seed_gives_the_same_answer_alone_batched_chunked_and_preempted(small_moe, device):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    params = [
        SamplingParams(seed=1, max_tokens=40, top_p=0.9, **penalties),
        SamplingParams(seed=-2, max_tokens=40),
        SamplingParams(seed=3, max_tokens=40, top_k=9, **penalties),
        SamplingParams(temperature=0, max_tokens=40, **penalties),
    ]
    with load(small_moe, device) as llm:
        alone = [generate(llm, [prompt], each)[0] for prompt, each in zip(PROMPTS, params, strict=True)]
        assert generate(llm, PROMPTS, params) == alone
    with load(small_moe, device, kv_cache_tokens=128, max_num_batched_tokens=7) as llm:
        assert generate(llm, PROMPTS, params) == alone
        assert llm.counters.preemptions > 0


def test_draws_follow_the_models_distribution(small_moe):
    with load(small_moe, max_num_seqs=256) as llm:
        _, logits = generate_with_logits(llm, [[5]], 1)
        top = logits[0].topk(3)
        params = [SamplingParams(seed=seed, top_k=3, max_tokens=1) for seed in range(1500)]
        counts = Counter(answer[0] for answer in generate(llm, [[5]] * 1500, params))
        shares = torch.tensor([counts[token] / 1500 for token in top.indices.tolist()])
        assert (shares - top.values.softmax(-1)).abs().max() < 0.04
        first, second = generate(llm, [[5]] * 2, SamplingParams(max_tokens=20))
        assert first != second  # with no seed


def test_defaults_come_from_the_generation_config_as_in_transformers(small_moe, tmp_path):
    folder = with_generation_config(small_moe, tmp_path, do_sample=False, repetition_penalty=1.5, max_new_tokens=25)
    expected = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").generate(
        torch.tensor(PROMPTS[:1])
    )
    with load(folder) as llm:
        assert generate(llm, PROMPTS[:1], None) == expected[:, 5:].tolist()
        assert generate(llm, PROMPTS[:1], SamplingParams(repetition_penalty=1)) != expected[:, 5:].tolist()


def test_stop_tokens_and_the_end_of_the_context(small_moe, tmp_path):
    def outcome(llm, **params):
        output = llm.generate({"prompt_token_ids": PROMPTS[0]}, SamplingParams(seed=0, **params))[0].outputs[0]
        return output.token_ids, output.finish_reason

    with load(small_moe) as llm:
        whole, reason = outcome(llm, max_tokens=1000)
        assert (len(whole), reason) == (75, "length")
    with load(with_generation_config(small_moe, tmp_path, eos_token_id=[whole[9], whole[4]])) as llm:
        assert outcome(llm) == (whole[:5], "stop")
        assert outcome(llm, ignore_eos=True) == (whole, "length")
        assert outcome(llm, ignore_eos=True, stop_token_ids=[whole[6]]) == (whole[:7], "stop")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [211]}, "211.*0 to 210"),
        ({"prompt_token_ids": [-1]}, "-1"),
        ({"prompt_token_ids": [1.5]}, "1.5"),
        ({"prompt_token_ids": [1] * 80}, "80 tokens"),
        ("text", "--skip-tokenizer-init"),
        (7, "A prompt is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_prompt_starts_nothing(small_moe, prompt, cause):
    with load(small_moe) as llm:
        with pytest.raises(BadInputError, match=cause):
            llm.generate([{"prompt_token_ids": [1]}, prompt], GREEDY)
        assert llm.engine.idle


def test_it_works_again_after_an_interrupt_in_the_middle_of_a_step(small_moe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with load(small_moe) as llm:
        expected = generate(llm, PROMPTS, GREEDY)
    with load(small_moe) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(llm.engine.runner.program.decoder.blocks[3], "block", interrupt)
            with pytest.raises(KeyboardInterrupt):
                generate(llm, PROMPTS, GREEDY)
        assert generate(llm, PROMPTS, GREEDY) == expected  # Half-written pages are not in the prefix cache.


def test_threads_share_one_llm(small_moe):
    with load(small_moe) as llm, ThreadPoolExecutor(4) as pool:
        expected = generate(llm, PROMPTS, GREEDY)
        assert list(pool.map(lambda prompt: generate(llm, [prompt], GREEDY)[0], PROMPTS)) == expected


def test_closing_or_dropping_frees_the_model(small_moe):
    closed, dropped = load(small_moe), load(small_moe)
    programs = [weakref.ref(llm.engine.runner.program) for llm in (closed, dropped)]
    generate(dropped, PROMPTS, GREEDY)
    closed.close()
    del dropped
    assert [program() for program in programs] == [None, None]
    with pytest.raises(SnugError, match="closed"):
        generate(closed, PROMPTS, GREEDY)


def test_a_missing_tokeniser_names_the_way_out(small_moe):
    with pytest.raises(BadInputError, match="--skip-tokenizer-init"):
        LLM(small_moe, device="cpu")


@pytest.mark.hub
def test_text_streams_stops_and_can_be_abandoned():
    case = greedy_cases(SMOLLM2)[0]
    with LLM(SMOLLM2, device="cpu", dtype="float32", max_model_len=4096, max_num_seqs=1) as llm:
        prompt = llm.chat_prompt(case["messages"])
        assert next(llm.stream(prompt, SamplingParams(temperature=0, ignore_eos=True))) == "Here"
        params = SamplingParams(temperature=0, stop=["hon func", "never"])
        assert "".join(llm.stream(prompt, params)) == "Here's a Pyt"
        output = llm.generate(prompt, params)[0].outputs[0]
        assert (output.text, output.token_ids, output.finish_reason) == ("Here's a Pyt", case["token_ids"][:5], "stop")
        assert llm.counters.steps < 20


def test_the_servers_options_are_checked_and_change_nothing(small_moe):
    with pytest.raises(BadInputError, match="--allowed-hosts"):
        load(small_moe, allowed_hosts="a/b")
    with load(small_moe) as plain, load(small_moe, served_model_name="m", api_key="k", shutdown_timeout=1) as llm:
        assert generate(llm, PROMPTS[:1], GREEDY) == generate(plain, PROMPTS[:1], GREEDY)


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_before_the_model_is_looked_for(option):
    with pytest.raises(BadInputError, match="parser cannot be 'nonesuch'"):
        load("./absent", **{option: "nonesuch"})
