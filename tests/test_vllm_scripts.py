"""These are the calls that vLLM's offline scripts make."""

import argparse

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugllm import LLM, BadInputError, EngineArgs, RequestOutput, SamplingParams, StructuredOutputsParams, TokensPrompt
from tests.support.bars import record_bars
from tests.support.tokenisers import TEMPLATE, save_talker

SMALL = {"device": "cpu", "max_model_len": 256}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(model=folder, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def answer(llm, prompt="Hello", params=GREEDY):
    return llm.generate(prompt, params)[0].outputs[0]


def test_arguments_that_cannot_change_the_answer_are_accepted_and_named(folder, llm, caplog):
    needless = {
        "enforce_eager": True,
        "enable_chunked_prefill": False,
        "disable_log_stats": True,
        "swap_space": 4,
        "max_logprobs": 100,
        "tokenizer": str(folder),
        "tokenizer_mode": "auto",
        "enable_lora": False,
        "pipeline_parallel_size": 1,
        "load_format": "safetensors",
        "compilation_config": {"cudagraph_capture_sizes": [1, 2]},
        "limit_mm_per_prompt": {"image": 0},
    }
    with LLM(model=folder, quantization=None, logits_processors=[], **needless, **SMALL) as other:
        assert answer(other) == answer(llm)
    assert all(name in caplog.text for name in needless)


def test_vllms_words_for_values_are_obeyed(folder):
    with LLM(folder, device="cpu", dtype="half", max_model_len="0.1k") as llm:
        assert (llm.plan.limits.max_model_len, llm.plan.to_json()["dtype"]) == (100, "float16")


@pytest.mark.parametrize(
    "given",
    [
        {"enable_lora": True},
        {"tokenizer": "another/model"},
        {"tokenizer_mode": "mistral"},
        {"quantization": "awq"},
        {"runner": "pooling"},
        {"logits_processors": [object]},
        {"generation_config": "vllm"},
        {"max_model_length": 5},
        {"seed": "1"},
    ],
    ids=lambda given: next(iter(given)),
)
def test_an_argument_that_would_change_the_answer_is_refused_by_name(folder, given):
    with pytest.raises(BadInputError, match=next(iter(given))):
        LLM(folder, **given, **SMALL)


def test_overridden_defaults_count_where_a_request_sets_none(folder, llm):
    def tokens(of, **settings):
        return answer(of, params=SamplingParams(ignore_eos=True, seed=1, **settings)).token_ids

    with LLM(folder, override_generation_config={"temperature": 5, "max_new_tokens": 9}, **SMALL) as other:
        assert tokens(other) == tokens(llm, temperature=5, max_tokens=9)
        assert tokens(other, temperature=0) == tokens(llm, temperature=0, max_tokens=9) != tokens(other)
    with pytest.raises(BadInputError, match="--override-generation-config, top_p must be"):
        LLM(folder, override_generation_config={"top_p": 2}, **SMALL)


def test_a_seed_repeats_a_run_whose_answers_still_differ(folder):
    def run(seed):
        with LLM(folder, seed=seed, **SMALL) as llm:
            params = SamplingParams(temperature=5, max_tokens=12, ignore_eos=True)
            own_seed = SamplingParams(temperature=5, max_tokens=12, seed=7)
            return [tuple(answer(llm, params=each).token_ids) for each in (params, params, own_seed)]

    first, again, other = run(0), run(0), run(1)
    assert first == again
    assert len({*first[:2], *other[:2]}) == 4
    assert first[2] == other[2]


def test_a_script_takes_the_engines_arguments_and_changes_the_default_settings(folder, llm):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=str(folder))
    args = parser.parse_args(["--device=cpu", "--max-model-len=0.25K", "-tp", "1", "--gpu-memory-utilization=.5"])
    for other in (LLM(**vars(args)), LLM.from_engine_args(EngineArgs.from_cli_args(args))):
        params = other.get_default_sampling_params()
        params.temperature, params.max_tokens, params.ignore_eos = 0, 12, True
        assert (other.plan.limits.max_model_len, answer(other, params=params)) == (256, answer(llm))
    params.top_p = 2
    with pytest.raises(BadInputError, match="top_p"):
        answer(llm, params=params)


def test_results_have_vllms_fields(llm, folder, tokenizer):
    params = SamplingParams(n=2, seed=0, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    first, second = llm.generate(["Hello", "Bye"], sampling_params=params, use_tqdm=False)
    assert isinstance(first, RequestOutput)
    assert (first.prompt, first.finished, int(first.request_id) < int(second.request_id)) == ("Hello", True, True)
    assert [(output.index, output.finished()) for output in first.outputs] == [(0, True), (1, True)]
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    for output in first.outputs:
        rows = model(torch.tensor([first.prompt_token_ids + output.token_ids])).logits[0, -7:-1].log_softmax(-1)
        assert output.cumulative_logprob == pytest.approx(rows[range(6), output.token_ids].sum().item(), abs=1e-3)
        for row in [*output.logprobs, *first.prompt_logprobs[1:]]:
            assert [each.decoded_token for each in row.values()] == [tokenizer.decode([token]) for token in row]
    assert answer(llm).cumulative_logprob is None


def test_stop_reason_is_the_string_or_the_token_that_was_asked_for(llm):
    def reasons(**stops):
        output = answer(llm, params=SamplingParams(temperature=0, max_tokens=12, **stops))
        return output.finish_reason, output.stop_reason

    tokenizer = llm.get_tokenizer()
    (letter,) = tokenizer.encode("a", add_special_tokens=False)
    assert reasons(allowed_token_ids=[letter]) == ("length", None)
    assert reasons(allowed_token_ids=[letter], stop=["b", "aa"]) == ("stop", "aa")
    assert reasons(allowed_token_ids=[letter], stop_token_ids=[letter]) == ("stop", letter)
    assert reasons(allowed_token_ids=[tokenizer.eos_token_id]) == ("stop", None)


def test_without_detokenize_there_are_only_tokens(llm):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=0)
    output = answer(llm, params=params)
    assert (output.text, output.token_ids) == ("", answer(llm).token_ids)
    assert output.logprobs[0][output.token_ids[0]].decoded_token is None


def test_a_prompt_may_be_bare_token_ids(llm):
    tokens = llm.get_tokenizer().encode("Hello")
    for prompts in (tokens, [tokens], TokensPrompt(prompt_token_ids=tokens)):
        assert answer(llm, prompts) == answer(llm)


def test_changing_the_tokeniser_changes_no_answer(folder, llm):
    with LLM(folder, **SMALL) as other:
        other.get_tokenizer().add_tokens(["Hello"])
        assert answer(other) == answer(llm)


@pytest.mark.parametrize(
    "given",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"add_generation_prompt": True, "chat_template": "Other" + TEMPLATE},
    ],
    ids=lambda given: str(given)[:60],
)
def test_a_chats_prompt_is_transformers(llm, tokenizer, given):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    (result,) = llm.chat(messages, GREEDY, False, **given)
    assert result.prompt == tokenizer.apply_chat_template(messages, tokenize=False, **given)
    assert result.prompt_token_ids == tokenizer.encode(result.prompt, add_special_tokens=False)
    assert not llm.chat(HELLO, GREEDY)[0].prompt.startswith("Other")


def test_the_prefix_cache_can_be_reset(llm):
    def cached():
        return llm.generate([1] * 40, GREEDY)[0].num_cached_tokens

    cached()
    assert (cached(), llm.reset_prefix_cache(), cached()) == (32, True, 0)


def test_settings_that_ask_for_nothing_are_accepted(llm):
    assert SamplingParams(best_of=1, logits_processors=None, spaces_between_special_tokens=False) == SamplingParams()
    assert StructuredOutputsParams(regex="a", disable_any_whitespace=False) == StructuredOutputsParams(regex="a")
    assert llm.generate("Hello", GREEDY, lora_request=None, priority=[3])[0].outputs[0] == answer(llm)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda llm: SamplingParams(best_of=4), "best_of"),
        (lambda llm: SamplingParams(stop="a", detokenize=False), "detokenize"),
        (lambda llm: StructuredOutputsParams(regex="a", whitespace_pattern=" "), "whitespace_pattern"),
        (lambda llm: llm.generate("a", GREEDY, lora_request=object()), "lora_request"),
        (lambda llm: llm.generate("a", GREEDY, frobnicate=1), "frobnicate"),
        (lambda llm: llm.generate("a", object()), "SamplingParams from snugllm"),
        (lambda llm: llm.chat(HELLO, GREEDY, tokenization_kwargs={"truncation": True}), "tokenization_kwargs"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}, GREEDY), "multi_modal_data"),
        (lambda llm: llm.generate({"prompt": "a", "prompt_embeds": torch.ones(2)}, GREEDY), "prompt_embeds"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_would_change_the_answer_is_refused_by_name(llm, call, name):
    with pytest.raises(BadInputError, match=name):
        call(llm)


def test_a_long_batch_has_a_bar_that_counts_its_answers(llm, monkeypatch):
    bars = record_bars(monkeypatch, "snugllm.llm.progress")
    monkeypatch.setattr("snugllm.llm.progress._SECONDS_BETWEEN_COUNTS", 0)
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in (3, 6, 9)]
    monkeypatch.setattr("snugllm.llm.progress._QUIET_SECONDS", float("inf"))
    llm.generate(["a"] * 3, params)
    monkeypatch.setattr("snugllm.llm.progress._QUIET_SECONDS", 0)
    llm.generate(["a"] * 3, params, use_tqdm=False)
    llm.generate("a", GREEDY)
    assert not bars
    llm.generate(["a"] * 3, params)
    assert [(total, [amount for amount in amounts if amount]) for total, amounts in bars] == [(3, [1, 1, 1])]
