"""Chat's custom tools and `allowed_tools`, as OpenAI's client sees them. The engine is scripted."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.support.tools import CALLS, OSLO, TOOLS

QUESTION = {"role": "user", "content": "Two to Oslo."}
FORMAT = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .+"}}
QUERY = {"type": "custom", "custom": {"name": "query", "description": "Runs SQL.", "format": FORMAT}}
ASK = {"model": "m", "messages": [QUESTION], "tools": [QUERY, *TOOLS]}
SQL = 'SELECT "ø"\nFROM trains'


def query(**arguments):
    return f"<tool_call>{json.dumps({'name': 'query', 'arguments': arguments})}</tool_call>"


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_a_custom_call_comes_out_as_text_and_goes_back(scripted):
    scripted.say(query(input=SQL) + CALLS["hermes"] + query(sql="SELECT 2"))
    reply = scripted.openai.chat.completions.create(**ASK)
    ChatCompletion.model_validate(reply.to_dict())
    message = reply.choices[0].message
    first, second, third = message.tool_calls
    assert (first.type, first.custom.name, first.custom.input, third.custom.input) == (
        "custom",
        "query",
        SQL,
        "SELECT 2",
    )
    assert json.loads(second.function.arguments) == OSLO
    assert "SELECT .+" in scripted.prompt

    chunks = scripted.openai.chat.completions.create(**ASK, stream=True)
    deltas = [call.to_dict() for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [delta["index"] for delta in deltas] == sorted(delta["index"] for delta in deltas)
    assert [delta["type"] for delta in deltas if "id" in delta] == ["custom", "function", "custom"]
    for index, text in ((0, SQL), (2, "SELECT 2")):
        assert "".join(delta["custom"]["input"] for delta in deltas if delta["index"] == index) == text

    result = {"role": "tool", "tool_call_id": first.id, "content": "Noon"}
    scripted.openai.chat.completions.create(**ASK | {"messages": [QUESTION, message, result]})
    assert json.dumps({"name": "query", "arguments": {"input": SQL}}, ensure_ascii=False) in scripted.prompt


@pytest.mark.parametrize("choice", [QUERY, allowing("auto", QUERY), allowing("required", QUERY)])
def test_a_choice_narrows_the_grammar_and_leaves_the_prompt(scripted, choice):
    scripted.openai.chat.completions.create(**ASK)
    scripted.openai.chat.completions.create(**ASK, tool_choice=choice)
    free, narrowed = scripted.engine.jobs[-2:]
    assert free.prompt == narrowed.prompt
    assert "query" in narrowed.grammar
    assert "find_train" not in narrowed.grammar


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (allowing("auto"), "lists no tool"),
        (allowing("sometimes", QUERY), "mode"),
        (allowing("auto", {"type": "function", "function": {"name": ["other"]}}), "not among the tools"),
        (allowing("auto", "query"), "named function"),
    ],
)
def test_a_bad_choice_is_refused(scripted, choice, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        scripted.openai.chat.completions.create(**ASK, tool_choice=choice)
