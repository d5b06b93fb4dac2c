"""Restrictions and GBNF in the real engine. Its model has random weights, so biases say what it wants to write."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, NoBadWordsLogitsProcessor

from snugllm import LLM, BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.spec.sampling import MOST_BAD_WORDS
from tests.support.tokenisers import END, TEMPLATE, save_talker, save_tokeniser

LIMITS = {"device": "cpu", "max_model_len": 128, "kv_cache_tokens": 128, "max_num_seqs": 8}
GREEDY = SamplingParams(temperature=0, max_tokens=16)
QUESTION = [{"role": "user", "content": "Hi"}]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **LIMITS) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def liking(ids, *texts):
    """Return biases under which the model writes the first of these tokens that it may."""
    return {ids(text)[0]: 100 - 20 * rank for rank, text in enumerate(texts)}


def answer(llm, **fields):
    return llm.generate("Hi", replace(GREEDY, **fields))[0].outputs[0]


def test_no_stop_token_comes_before_min_tokens(llm, ids):
    output = answer(llm, min_tokens=5, stop_token_ids=ids("b"), logit_bias=liking(ids, END, "b", "a"))
    assert (output.token_ids, output.finish_reason) == (ids("a") * 5 + ids(END), "stop")


@pytest.mark.parametrize(("fields", "text"), [({}, "xxxx"), ({"include_stop_str_in_output": True}, "xxxxxx")])
def test_no_stop_string_ends_within_min_tokens(llm, ids, fields, text):
    assert answer(llm, min_tokens=5, stop="xx", logit_bias=liking(ids, "x"), **fields).text == text


def test_a_stop_token_is_shown_on_request(llm, ids):
    fields = {"stop_token_ids": ids("x"), "logit_bias": liking(ids, "x")}
    assert answer(llm, **fields).text == ""
    assert answer(llm, **fields, include_stop_str_in_output=True).text == "x"


def test_min_tokens_holds_beside_a_grammar_until_that_is_complete(llm, ids):
    fields = {"structured_outputs": StructuredOutputsParams(regex="x{1,6}"), "logit_bias": liking(ids, END)}
    assert [answer(llm, min_tokens=least, **fields).text for least in (0, 4, 9)] == ["x", "xxxx", "xxxxxx"]


def test_bad_words_are_those_of_transformers(llm, ids):
    words = ["xx", "xyx", "zz", "q"]
    biases = liking(ids, "q", "x", "y", "z")
    processor = NoBadWordsLogitsProcessor([ids(word) for word in words])
    scores = torch.zeros(1, 400)
    scores[0, list(biases)] = torch.tensor(list(biases.values()), dtype=torch.float32)
    expected = ids("Hi")
    for _ in range(16):
        expected.append(int(processor(torch.tensor([expected]), scores).argmax()))
    assert answer(llm, bad_words=words, logit_bias=biases).token_ids == expected[-16:]


def test_restrictions_hold_under_preemption(llm, ids):
    allowed = ids("x") + ids("y") + ids(END)
    params = SamplingParams(
        seed=1, n=4, max_tokens=50, min_tokens=40, allowed_token_ids=allowed, bad_words=["xx", "yyy"]
    )
    before = llm.counters.preemptions
    for output in llm.generate("Hi", params)[0].outputs:
        assert re.fullmatch("[xy]{40,}", output.text)
        assert not re.search("xx|yyy", output.text)
    assert llm.counters.preemptions > before


def test_an_answer_with_no_token_left_fails_clearly(llm, ids):
    for fields in ({"bad_words": ["xx"]}, {"structured_outputs": StructuredOutputsParams(regex="xy")}):
        with pytest.raises(BadInputError, match="leave no token"):
            answer(llm, allowed_token_ids=ids("x"), **fields)
    assert answer(llm, allowed_token_ids=ids("x"), bad_words=["xx"], stop="x").finish_reason == "stop"
    assert answer(llm, allowed_token_ids=ids("x")).text == "x" * 16


@pytest.mark.parametrize(("kept", "length"), [(5, 5), (-1, 128 - 16)])
def test_a_prompt_is_truncated_from_the_left(llm, kept, length):
    prompt = list(range(200))
    [result] = llm.generate({"prompt_token_ids": prompt}, replace(GREEDY, truncate_prompt_tokens=kept))
    assert result.prompt_token_ids == prompt[-length:]


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 17},
        {"truncate_prompt_tokens": 0},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [400]},
        {"bad_words": [" "]},
        {"bad_words": "word"},
        {"bad_words": ["a"] * (MOST_BAD_WORDS + 1)},
        {"thinking_token_budget": 3},
    ],
)
def test_bad_fields_are_refused_by_name(llm, fields):
    with pytest.raises(BadInputError, match=next(iter(fields))):
        answer(llm, **fields)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "SELECT " col_name\ncol_name ::= ("a" | "ab") "bc" [0-9&]{2,3}', "SELECT ab?bc[0-9&]{2,3}"),
        (r'root ::= "\u00e9a\x22\\" [\u0041-\x43\]] "" "z"{0} "\n"', r'éa"\\[A-C\]]\n'),
        ('# Nested.\nroot ::= "(" root ")" | "x"', r"\(*x\)*"),
    ],
)
def test_an_answer_follows_its_gbnf(llm, grammar, pattern):
    params = SamplingParams(seed=2, n=4, max_tokens=40, structured_outputs=StructuredOutputsParams(grammar=grammar))
    for output in llm.generate("Hi", params)[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.text.count("(") == output.text.count(")")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: /a/", "not GBNF"),
        ('root ::= "a\\', "not GBNF"),
        (r'root ::= "\ud800"', "No character has this number"),
        (r"root ::= [\U00110000]", "No character has this number"),
        ("root ::= other", "no rule other"),
        ('root ::= "a"{99999}', "repetitions"),
        ("root ::= " + '"a"? ' * 12_000, "repetitions"),
        ("root ::= root", "cannot follow"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "too deep"),
        ("root ::= a0\n" + "\n".join(f"a{n} ::= a{n + 1}" for n in range(3000)), "too deep"),
        ('root ::= a40\na0 ::= "a"\n' + "\n".join(f"a{n + 1} ::= a{n} a{n}" for n in range(40)), "parts"),
    ],
    ids=range(11),
)
def test_a_bad_gbnf_is_refused(llm, grammar, cause):
    with pytest.raises(BadInputError, match=cause):
        answer(llm, structured_outputs=StructuredOutputsParams(grammar=grammar))


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_is_closed_when_its_budget_is_spent(llm, ids, budget):
    params = replace(GREEDY, thinking_token_budget=budget, logit_bias=liking(ids, "x"))
    message = llm.chat(QUESTION, params, **THINKS)[0].outputs[0].message
    assert (message.get("reasoning") or "", message["content"]) == ("x" * budget, "x" * (15 - budget))


def test_a_format_follows_the_closed_reasoning(llm, ids):
    output = StructuredOutputsParams(choice=["yes"])
    params = replace(GREEDY, thinking_token_budget=3, logit_bias=liking(ids, "x", "y"), structured_outputs=output)
    message = llm.chat(QUESTION, params, **THINKS)[0].outputs[0].message
    assert (message["reasoning"], message["content"]) == ("xxx", "yes")


@pytest.mark.parametrize(("variables", "budget"), [({"enable_thinking": True}, 16), ({}, 4)])
def test_a_budget_that_is_not_reached_needs_no_mask(llm, monkeypatch, variables, budget):
    monkeypatch.setattr(llm.engine, "_step_in_halves", None)
    params = replace(GREEDY, thinking_token_budget=budget, ignore_eos=True)
    assert len(llm.chat(QUESTION, params, chat_template_kwargs=variables)[0].outputs[0].token_ids) == 16


def test_template_variables_have_defaults(folder):
    with LLM(folder, default_chat_template_kwargs='{"enable_thinking": true}', **LIMITS) as llm:
        forms = [llm.chat_prompt(QUESTION, given)["answer_form"] for given in ({}, {"thinking": False})]
    assert [form.reasoning for form in forms] == ["open", "closed"]


@pytest.mark.parametrize(
    ("markers", "opener", "closer"),
    [([], "<think>", "</think>"), (["<|channel>", "<channel|>"], "<|channel>thought", "<channel|>")],
)
def test_plain_tags_and_gemmas_are_closed(tmp_path, markers, opener, closer):
    template = TEMPLATE.replace("<think>", opener).replace("</think>", closer)
    folder = save_tokeniser(save_talker(tmp_path), template, markers)
    x = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("x")
    with LLM(folder, **LIMITS) as llm:
        params = replace(GREEDY, thinking_token_budget=3, logit_bias={x: 100})
        output = llm.chat(QUESTION, params, **THINKS)[0].outputs[0]
    assert re.fullmatch(f"xxx{re.escape(closer)}x+", output.text)
    assert output.message["reasoning"] == "xxx"
