"""The Messages API, as Anthropic's client sees it. The engine is scripted."""

import anthropic
import pytest
from anthropic.types import Message

from tests.support.tools import CALLS, OSLO, TOOLS, for_anthropic

QUESTION = {"role": "user", "content": "Two to Oslo."}
ASK = {"model": "m", "messages": [QUESTION], "max_tokens": 500}
AGENT = {"tools": for_anthropic(TOOLS), "thinking": {"type": "enabled", "budget_tokens": 1024}}


def answer(scripted, **fields):
    """The whole reply, after checking that it validates and that the stream adds up to the same."""
    whole = scripted.anthropic.messages.create(**ASK | fields)
    Message.model_validate(whole.to_dict())
    with scripted.anthropic.messages.stream(**ASK | fields) as stream:
        streamed = stream.get_final_message()
    varying = {"id": True, "content": {"__all__": {"id"}}}
    assert streamed.model_dump(exclude=varying, exclude_none=True) == whole.model_dump(
        exclude=varying, exclude_none=True
    )
    return whole


def test_a_turn_with_thinking_and_calls_comes_out_and_goes_back(scripted):
    scripted.say(f'Hm.</think>Wait.{CALLS["hermes"]}<tool_call>{{"name": "list_stations"}}</tool_call>')
    reply = answer(scripted, **AGENT)
    thought, text, first, second = reply.content
    assert (thought.thinking, text.text, first.input, second.input) == ("Hm.", "Wait.", OSLO, {})
    assert reply.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": second.id, "content": "No list", "is_error": True},
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Noon"}]},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    messages = [QUESTION, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    request = {"messages": messages, "system": [{"type": "text", "text": "Be brief."}], **AGENT}
    usage = answer(scripted, **request).usage
    assert scripted.prompt.partition("<|end|>")[2] == (
        "<|start|>system Be brief.<|end|><|start|>user Two to Oslo.<|end|><|start|>assistant<think>Hm.</think> Wait."
        '<tool_call>{"name": "find_train", "arguments": {"to": "Oslo", "seats": 2}}</tool_call>'
        '<tool_call>{"name": "list_stations", "arguments": {}}</tool_call><|end|>'
        "<|start|>tool Noon<|end|><|start|>tool Error: No list<|end|><|start|>user Well?<|end|>"
        "<|start|>assistant<think>"
    )
    counted = scripted.anthropic.messages.count_tokens(model="m", **request).input_tokens
    assert counted == usage.input_tokens == len(scripted.engine.jobs[-1].prompt)


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "Hello", "end_turn", None),
        ({"max_tokens": 2}, "He", "max_tokens", None),
        ({"stop_sequences": ["x", "lo"]}, "Hel", "stop_sequence", "lo"),
        ({"max_tokens": 10**9}, "Hello", "end_turn", None),
    ],
)
def test_endings(scripted, fields, text, reason, sequence):
    reply = answer(scripted, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_a_last_message_of_the_assistant_is_continued(scripted):
    answer(scripted, messages=[QUESTION, {"role": "assistant", "content": "The train is"}])
    assert scripted.prompt.endswith("assistant The train is")


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "any"}},
        {"tool_choice": {"type": "tool", "name": "find_train"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
    ],
)
def test_forced_calls_and_formats_reach_the_engine(scripted, fields):
    scripted.anthropic.messages.create(**ASK | AGENT, extra_body=fields)
    assert scripted.engine.jobs[-1].grammar


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_errors_have_anthropics_shape(scripted, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        scripted.anthropic.messages.create(**ASK, extra_body=fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
