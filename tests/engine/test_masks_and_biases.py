"""Grammars and biases in the real engine, on a model of random weights that knows no JSON."""

import itertools
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import replace

import jsonschema
import pytest
import torch

from snugllm import LLM, BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.engine.grammars import matchers
from tests.support.tokenisers import save_talker
from tests.support.tools import tool
from tests.support.workspace import watch_workspace

SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "line": {"enum": ["red", "blue"]}},
    "required": ["open", "line"],
    "additionalProperties": False,
}
FREE = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
DIGITS = SamplingParams(seed=1, frequency_penalty=2, structured_outputs=StructuredOutputsParams(regex=r"\d{20}"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, tmp_path_factory):
    limits = {"max_model_len": 512, "kv_cache_tokens": 2048, "max_num_seqs": 80, "max_num_batched_tokens": 128}
    with LLM(save_talker(tmp_path_factory.mktemp("talker")), device=request.param, **limits) as loaded:
        yield loaded


def texts(results):
    return [output.text for result in results for output in result.outputs]


@contextmanager
def within_the_plan(llm):
    """On a GPU: nothing waits for the device, and the workspace suffices."""
    if not llm.plan.gpu:
        yield
        return
    workspace = watch_workspace()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert workspace() <= llm.plan.device.items["workspace"]


def test_each_request_of_a_batch_gets_its_own_mask_and_bias(llm):
    alone = llm.generate("free", replace(FREE, logprobs=1))[0].outputs[0]
    params = [
        SamplingParams(n=70, top_p=0.9, structured_outputs=StructuredOutputsParams(json=SCHEMA), max_tokens=400),
        replace(FREE, logprobs=1),
        DIGITS,
        replace(FREE, logit_bias={65: 100}, logprobs=1),
        SamplingParams(logit_bias={65: 100}, structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
    ]
    with within_the_plan(llm):
        objects, free, digits, biased, choice = llm.generate(["a", "free", "b", "free", "c"], params)
    for text in texts([objects]):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts([objects]))) > 3
    assert free.outputs[0].token_ids == alone.token_ids
    assert re.fullmatch(r"\d{20}", digits.outputs[0].text)
    assert biased.outputs[0].token_ids == [65] * 24
    assert alone.token_ids[0] in biased.outputs[0].logprobs[0]  # Scores are the model's own.
    assert choice.outputs[0].text in ("yes", "no")
    assert llm.plan.device.items["masks_and_biases"] >= llm.engine.runner.program.sampler.masks_and_biases.nbytes


def test_a_late_mask_holds_up_nobody_else_and_changes_nothing(llm, monkeypatch):
    expected, next_mask, may_finish = (
        texts(llm.generate(["a", "b"], [DIGITS, FREE])),
        matchers._next_mask,
        threading.Event(),
    )
    monkeypatch.setattr(matchers, "_next_mask", lambda *given: may_finish.wait(60) and next_mask(*given))
    constrained = llm.stream("a", DIGITS)
    first = next(constrained)
    free = texts(llm.generate("b", FREE))
    assert llm.engine.grammars.late()
    may_finish.set()
    assert [first + "".join(constrained), *free] == expected


def test_penalties_do_not_count_the_token_of_a_late_mask(llm, monkeypatch):
    grammars = llm.engine.grammars
    params = replace(DIGITS, max_tokens=12, frequency_penalty=2.0, repetition_penalty=1.5)
    expected = texts(llm.generate("a", params))
    counts = llm.engine.runner.program.sampler.seen.clone()
    collect = grammars.collect
    is_late = itertools.cycle([True, False, False])
    monkeypatch.setattr(grammars, "collect", lambda *given: {} if next(is_late) else collect(*given))
    assert texts(llm.generate("a", params)) == expected
    assert llm.engine.runner.program.sampler.seen.equal(counts)


def test_a_grammar_that_fails_on_the_way_ends_only_its_own_request(llm, monkeypatch):
    expected, next_mask = texts(llm.generate("b", FREE)), matchers._next_mask
    monkeypatch.setattr(matchers, "_next_mask", lambda matcher, _: next_mask(matcher, 65))
    free = llm.stream("b", FREE)
    first = next(free)
    with pytest.raises(BadInputError, match="could not follow the format"):
        llm.generate("a", DIGITS)
    assert [first + "".join(free)] == expected


def test_chat_gives_a_required_call_after_the_reasoning(llm):
    close_thinking = llm._frontend.tokenizer.added_tokens["</think>"]
    (result,) = llm.chat(
        [{"role": "user", "content": "Go"}],
        SamplingParams(seed=0, logit_bias={close_thinking: 3, llm._frontend.tokenizer.added_tokens["<tool_call>"]: -9}),
        chat_template_kwargs={"thinking": True},
        tools=[tool("set", ["open"], open={"type": "boolean"})],
        tool_choice={"type": "function", "function": {"name": "set"}},
    )
    message = result.outputs[0].message
    assert message["reasoning"]
    assert [
        call["function"]["arguments"] in ('{"open": true}', '{"open": false}') for call in message["tool_calls"]
    ] == [True]
