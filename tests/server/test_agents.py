"""Both makers' clients take the real granite through a tool loop."""

import json

import anthropic
import pytest

from tests.support.checkpoints import GRANITE
from tests.support.server import serving
from tests.support.tools import for_anthropic, for_responses, tool

pytestmark = [pytest.mark.hub, pytest.mark.granite, pytest.mark.parametrize("stream", [False, True])]

WEATHER = tool("get_weather", ["city"], city={"type": "string"})
WEATHER["function"]["description"] = "Get the current weather in a city."
QUESTION = {"role": "user", "content": "What is the weather in Oslo right now?"}
RESULT = '{"city": "Oslo", "temperature_celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def server():
    with serving(GRANITE, "--device", "cpu", "--max-model-len", "2048") as running:
        yield running


def turn_of_openai(server, stream, **fields):
    request = {"model": GRANITE, "tools": [WEATHER], "temperature": 0, "max_tokens": 100} | fields
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    with server.client.chat.completions.stream(**request) as events:
        return events.get_final_completion().choices[0]


def test_openai(server, stream):
    def turn(messages):
        return turn_of_openai(server, stream, messages=messages)

    first = turn([QUESTION])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    second = turn([QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    assert (second.finish_reason, "17" in second.message.content) == ("stop", True)


def test_responses(server, stream):
    def turn(items):
        request = {"model": GRANITE, "input": items, "tools": for_responses([WEATHER]), "temperature": 0}
        if not stream:
            return server.client.responses.create(**request, max_output_tokens=100)
        with server.client.responses.stream(**request, max_output_tokens=100) as events:
            return events.get_final_response()

    (call,) = turn([QUESTION]).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    second = turn([QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    assert (second.status, "17" in second.output_text) == ("completed", True)
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_anthropic(server, stream):
    def turn(messages):
        request = {"model": GRANITE, "messages": messages, "tools": for_anthropic([WEATHER]), "max_tokens": 100}
        request["extra_body"] = {"temperature": 0}
        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
            if not stream:
                return client.messages.create(**request)
            with client.messages.stream(**request) as events:
                return events.get_final_message()

    first = turn([QUESTION])
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = turn([QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (second.stop_reason, "17" in second.content[0].text) == ("end_turn", True)
    assert second.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_call_can_be_forced(server, stream, choice):
    messages = [{"role": "user", "content": "Say hello to Oslo."}]
    (call,) = turn_of_openai(server, stream, messages=messages, tool_choice=choice).message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("get_weather", ["city"])
