"""The Responses API, as OpenAI's client and Codex see it. The engine is scripted."""

import json

import openai
import pydantic
import pytest

from tests.support.responses import events_of, respond, text_in
from tests.support.tools import CALLS, OSLO, TOOLS, for_responses

QUESTION = {"role": "user", "content": "Two to Oslo."}
ASK = {"model": "m", "input": [QUESTION]}
AGENT = {"tools": for_responses(TOOLS), "reasoning": {"effort": "high"}}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
RAIL = {"type": "namespace", "name": "rail", "description": "About trains.", "tools": for_responses(TOOLS)}
CODEX = {
    "model": "m",
    "instructions": "You are Codex.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Two to Oslo."}]},
    ],
    "tools": [PATCH, RAIL, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-conversation",
    "client_metadata": {"x-codex-installation-id": "1"},
}


class Trip(pydantic.BaseModel):
    to: str
    seats: int


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_a_turn_with_reasoning_and_calls_comes_out_and_goes_back(scripted):
    scripted.say(f"Hm.</think>Wait.{CALLS['hermes']}{call('list_stations')}")
    respond(scripted.http, ASK | AGENT)
    reply = scripted.openai.responses.create(**ASK | AGENT)
    thought, _, first, second = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm.", "Wait.", "completed")
    assert (first.name, json.loads(first.arguments), second.arguments) == ("find_train", OSLO, "{}")
    assert reply.usage.output_tokens_details.reasoning_tokens == len(
        scripted.frontend.encode("Hm.", add_special_tokens=False)
    )

    results = [
        {"type": "function_call_output", "call_id": second.call_id, "output": "No list"},
        {"type": "function_call_output", "call_id": first.call_id, "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    items = [QUESTION, *reply.output, *results]
    usage = scripted.openai.responses.create(model="m", instructions="Be brief.", input=items, **AGENT).usage
    assert scripted.prompt.partition("<|end|>")[2] == (
        "<|start|>system Be brief.<|end|><|start|>user Two to Oslo.<|end|><|start|>assistant<think>Hm.</think> Wait."
        '<tool_call>{"name": "find_train", "arguments": {"to": "Oslo", "seats": 2}}</tool_call>'
        '<tool_call>{"name": "list_stations", "arguments": {}}</tool_call><|end|>'
        "<|start|>tool Noon<|end|><|start|>tool No list<|end|><|start|>assistant<think>"
    )
    assert usage.input_tokens == len(scripted.engine.jobs[-1].prompt)


def test_the_sdk_streams_and_parses(scripted):
    scripted.say(json.dumps(OSLO))
    request = {"model": "m", "input": "Two to Oslo.", "text_format": Trip, "reasoning": {"effort": "none"}}
    assert scripted.openai.responses.parse(**request).output_parsed == Trip(**OSLO)
    assert "seats" in scripted.engine.jobs[-1].grammar
    with scripted.openai.responses.stream(**request) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Trip(**OSLO)
    assert snapshots[-1] == json.dumps(OSLO)

    scripted.say(call("Trip", **OSLO))
    with scripted.openai.responses.stream(**ASK, tools=[openai.pydantic_function_tool(Trip)]) as stream:
        assert stream.get_final_response().output[-1].parsed_arguments == Trip(**OSLO)


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_all_that_codex_sends_makes_the_round_trip(scripted, kept):
    patch = '*** Begin "Patch"\n+ø'
    scripted.say(f"Hm, ø.</think>{call('apply_patch', input=patch)}{call('rail__find_train', **OSLO)}")
    thought, edit, search = respond(scripted.http, CODEX)["output"]
    assert (edit["type"], edit["name"], edit["input"]) == ("custom_tool_call", "apply_patch", patch)
    assert (search["type"], search["namespace"], search["name"]) == ("function_call", "rail", "find_train")
    assert "start: /.+/" in scripted.prompt
    assert scripted.prompt.count("About trains.") == 1
    assert "web_search" not in scripted.prompt

    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    turn = [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None} | {kept: thought[kept]},
        edit,
        search,
        {"type": "custom_tool_call_output", "call_id": edit["call_id"], "output": "Done"},
        {"type": "function_call_output", "call_id": search["call_id"], "output": [picture]},
    ]
    respond(scripted.http, CODEX | {"input": CODEX["input"] + turn})
    assert "<think>Hm, ø.</think>" in scripted.prompt
    assert json.dumps({"name": "apply_patch", "arguments": {"input": patch}}, ensure_ascii=False) in scripted.prompt
    assert '{"name": "rail__find_train", "arguments": {"to"' in scripted.prompt


@pytest.mark.parametrize("sealed", ["gAAAAABo", "snug:%", "snug:/w=="])
def test_reasoning_that_cannot_be_read_does_not_end_the_conversation(scripted, sealed):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": sealed}
    respond(scripted.http, {"input": [QUESTION, thought, {"role": "assistant", "content": "Yes."}, QUESTION]})
    assert "assistant Yes." in scripted.prompt


@pytest.mark.parametrize(("said", "most", "text"), [("Hello", 2, "He"), (CALLS["hermes"], 20, '{"to')])
def test_an_answer_that_is_cut_off_is_incomplete(scripted, said, most, text):
    scripted.say(said)
    reply = respond(scripted.http, ASK | {"tools": AGENT["tools"], "max_output_tokens": most})
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (reply["output"][-1]["status"], reply["usage"]["output_tokens"]) == ("incomplete", most)
    assert text_in(reply["output"][-1]).startswith(text)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find_train"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "find_train"}]},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "find_train"}]},
    ],
)
def test_a_choice_narrows_the_grammar_and_not_the_prompt(scripted, choice):
    respond(scripted.http, ASK | AGENT | {"tool_choice": choice})
    grammar = scripted.engine.jobs[-1].grammar
    assert "find_train" in grammar
    assert "list_stations" not in grammar
    assert "list_stations" in scripted.prompt


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1", "input": []}, "stores no conversations"),
        ({"conversation": {"id": "conv_1"}}, "stores no conversations"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "stores no conversations"),
        ({"input": [{"id": "rs_1"}]}, "stores no conversations"),
        ({"input": []}, "input"),
        ({"input": [3]}, "input"),
        ({"input": [{"type": []}]}, "input"),
        ({"input": [{"type": "computer_call"}]}, "call_id"),
        ({"input": [{"type": "web_search_call"}], "instructions": "Be brief."}, "Add a message"),
        ({"input": [{"type": "compaction_trigger"}]}, "does not compact"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{}"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "image"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "definition"),
        ({"tools": [RAIL, {"type": "function", "name": "rail__find_train"}]}, "same name"),
        ({"tools": [RAIL | {"tools": [{}] * 600}] * 2}, "may have 1024 tools, and this one has 1200"),
        ({"tools": [PATCH], "tool_choice": {"type": "custom", "name": "other"}}, "other"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_a_refusal_names_its_cause(scripted, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        scripted.openai.responses.create(**ASK, extra_body=fields)


def test_a_prompt_that_is_too_long_is_refused_in_the_form_that_the_client_accepts(scripted, monkeypatch):
    monkeypatch.setattr(scripted.frontend, "max_model_len", 8)
    with pytest.raises(openai.BadRequestError) as refusal:
        scripted.openai.responses.create(**ASK, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    reply = scripted.http.post("/v1/responses", json=ASK | {"stream": True}, headers={"accept": "text/event-stream"})
    last = events_of(reply.text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_stream_that_outlasts_the_drain_fails_with_what_it_has(start_scripted, scripted):
    with start_scripted(shutdown_timeout=0) as server:
        server.say("H", end=False)
        with scripted.openai.with_options(base_url=f"{server.url}/v1").responses.create(**ASK, stream=True) as stream:
            next(event for event in stream if event.type == "response.output_text.delta")
            server.server.should_exit = True
            (last,) = stream
    assert (last.type, last.response.error.code, last.response.output_text) == ("response.failed", "server_error", "H")
    assert "stopping" in last.response.error.message
