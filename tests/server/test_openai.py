"""Tool calls, reasoning and choices, as OpenAI's client sees them. The engine is scripted."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from tests.support.tools import CALLS, OSLO, TOOLS

ASK = {"model": "m", "messages": [{"role": "user", "content": "Two to Oslo."}]}
THINKING = {"reasoning_effort": "high"}  # The prompt then opens the reasoning.


def answer(client, **fields):
    """The whole reply, after checking that both forms validate and that the stream adds up to the same."""
    whole = client.chat.completions.create(**ASK | fields)
    ChatCompletion.model_validate(whole.to_dict())
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ASK | fields, stream=True):
        ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole.choices[0])
    return summary(whole.choices[0])


def summary(choice):
    message = choice.message
    reasoning = getattr(message, "reasoning", "")
    assert getattr(message, "reasoning_content", "") == reasoning
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert all(call.id for call in message.tool_calls or ())
    return reasoning, message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
def test_every_syntax_reaches_the_client_with_no_marker(start_scripted, scripted, name):
    """Among the calls is one without arguments, and their block opens before the reasoning has closed."""
    calls = [("find_train", OSLO), ("list_stations", {})]
    with start_scripted(tool_call_parser=name) as server:
        server.say("Hm.<|start|>" + TOOL_SYNTAXES[name].write(calls))
        reply = answer(scripted.openai.with_options(base_url=f"{server.url}/v1"), tools=TOOLS, **THINKING)
    separators = (",", ":") if name == "gemma4" else None
    written = [(tool, json.dumps(arguments, separators=separators)) for tool, arguments in calls]
    assert reply == ("Hm.", "", written, "tool_calls")


def test_every_delta_of_a_call_has_its_index_and_arguments_come_in_parts(scripted):
    scripted.say(CALLS["hermes"] * 2)
    chunks = scripted.openai.chat.completions.create(**ASK, tools=TOOLS, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.index for call in deltas] == [0] * (len(deltas) // 2) + [1] * (len(deltas) // 2)
    assert (len(deltas) > 10, sum(call.id is not None for call in deltas)) == (True, 2)


def test_reasoning_that_never_closes_is_the_answer_unless_it_was_cut(scripted):
    scripted.say("xyz")
    assert answer(scripted.openai, **THINKING) == ("xyz", "xyz", [], "stop")
    assert answer(scripted.openai, **THINKING, max_tokens=2) == ("xy", "", [], "length")


def test_a_call_that_is_cut_off_does_not_pass_for_a_whole_one(scripted):
    scripted.say(CALLS["hermes"])
    enough = len(scripted.frontend.encode(CALLS["hermes"].partition("Oslo")[0]))
    assert answer(scripted.openai, tools=TOOLS, max_tokens=enough)[2:] == ([("find_train", '{"to": "')], "length")
    assert answer(scripted.openai, tools=TOOLS, stop="Oslo")[2:] == ([("find_train", '{"to": "')], "stop")


def test_tool_choice_none_and_single_calls_end_the_answer(scripted):
    scripted.say("Well. " + CALLS["hermes"] * 2, end=False)
    assert answer(scripted.openai, tools=TOOLS, tool_choice="none") == ("", "Well.", [], "stop")
    assert "find_train" not in scripted.prompt
    assert answer(scripted.openai, tools=TOOLS, parallel_tool_calls=False)[2] == [("find_train", json.dumps(OSLO))]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_either_name(scripted, name):
    messages = [*ASK["messages"], {"role": "assistant", "content": "When?", name: "No date."}, *ASK["messages"]]
    scripted.openai.chat.completions.create(model="m", messages=messages)
    assert "<think>No date.</think> When?" in scripted.prompt


def test_n_gives_choices_with_seeds_of_their_own_and_counts_the_prompt_once(scripted):
    request = {"model": "m", "prompt": [[1, 2], [3]], "n": 3, "seed": 7, "max_tokens": 2}
    reply = scripted.openai.completions.create(**request)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(index, "He") for index in range(6)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    seeds = [job.sampling.seed for job in scripted.engine.jobs[-6:]]
    assert (seeds[0], len(set(seeds)), seeds[:3]) == (7, 3, seeds[3:])

    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = scripted.openai.chat.completions.create(**ASK, n=2, stream=True, stream_options=usage)
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role] == [0, 1]
    assert {chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason} == {0, 1}
    assert last.usage.total_tokens == chunks[-1].usage.total_tokens > chunks[2].usage.total_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
        {"structured_outputs": {"choice": ["a"]}},
        {"guided_json": '{"type": "string"}'},
        {"guided_choice": ["a"]},
        {"regex": "a"},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
)
def test_each_way_to_ask_for_a_format_reaches_the_engine(scripted, fields):
    scripted.openai.chat.completions.create(**ASK, extra_body=fields)
    assert scripted.engine.jobs[-1].grammar


def test_what_snug_lacks_is_refused_by_name_unless_it_asks_for_nothing(scripted):
    lacking = {"best_of": 2, "echo": True, "functions": [{}], "ebnf": ""}
    for name, value in lacking.items():
        with pytest.raises(openai.BadRequestError, match=f"not support {name}"):
            scripted.openai.chat.completions.create(**ASK, extra_body={name: value})
    idle = {"best_of": 1, "stop": None, "n": None, "tools": [], "user": "me", "response_format": {"type": "text"}}
    assert answer(scripted.openai, extra_body=idle)[1] == "Hello"


def test_tokenize_and_detokenize(scripted):
    scripted.openai.chat.completions.create(**ASK, tools=TOOLS)
    reply = scripted.http.post("/tokenize", json=ASK | {"tools": TOOLS}).json()
    assert (reply["tokens"], reply["count"]) == (scripted.engine.jobs[-1].prompt, len(reply["tokens"]))
    tokens = scripted.http.post("/tokenize", json={"prompt": "Bodø<think>"}).json()["tokens"]
    assert scripted.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "Bodø<think>"}
