"""Agents send their whole history with each request, so nothing that stays in it may be refused."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugllm.server.requests import generating, left_out
from snugllm.server.requests.intake import parse_json
from snugllm.text import attachments

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
NOTE = "was here. You cannot see it"
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
PICTURE = {"type": "image", "source": SOURCE}
PICTURE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ATTACHMENTS = [
    (MESSAGES, PICTURE),
    (MESSAGES, {"type": "document", "source": SOURCE}),
    (MESSAGES, {"type": "container_upload", "file_id": "f"}),
    (CHAT, PICTURE_URL),
    (CHAT, {"type": "file", "file": {"file_data": "AAAA"}}),
]


def user(*parts):
    return {"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}


def text(words):
    return {"type": "text", "text": words}


def tool_turn(route, result):
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
        return [user("Look."), call, user({"type": "tool_result", "tool_use_id": "1", "content": result})]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]}
    return [user("Look."), call, {"role": "tool", "tool_call_id": "1", "content": result}]


def post(server, route, messages, **fields):
    key = "input" if route == RESPONSES else "messages"
    return server.http.post(route, content=json.dumps({key: messages, "max_tokens": 20} | fields))


def prompt_of(server, route, messages, **fields):
    reply = post(server, route, messages, **fields)
    assert reply.status_code == 200, reply.text
    return server.prompt


@pytest.mark.parametrize(("route", "part"), ATTACHMENTS)
def test_an_attachment_is_a_note_except_in_the_question(scripted, route, part):
    earlier = [user("See this.", part), {"role": "assistant", "content": "No."}, user("Go on.")]
    after_results = [*tool_turn(route, "Attached."), user(part)]
    for messages in (earlier, tool_turn(route, [text("Read."), part]), after_results):
        prompt = prompt_of(scripted, route, messages)
        assert prompt.count(NOTE) == 1
        assert "AAAA" not in prompt
    for reminders in ([], [{"role": "system", "content": "Be brief."}]):
        refusal = post(scripted, route, [user("What is this?", part), *reminders])
        assert (refusal.status_code, part["type"] in refusal.text) == (400, True)


def test_a_picture_is_logged_once(scripted, server_log):
    attachments._note.cache_clear()
    for _ in range(2):
        prompt_of(scripted, MESSAGES, tool_turn(MESSAGES, [PICTURE, PICTURE]))
    assert sum("replaced by a note" in line for line in server_log) == 1


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Oslo is cold."}},
        {"type": "document", "source": {"type": "content", "content": [text("Oslo is cold."), PICTURE]}},
        {"type": "search_result", "title": "Oslo", "source": "atlas", "content": [text("Oslo is cold.")]},
    ],
)
def test_a_block_that_holds_text_is_read(scripted, block):
    for messages in ([user(block, "Is it?")], tool_turn(MESSAGES, [block])):
        assert "Oslo is cold." in prompt_of(scripted, MESSAGES, messages)


HOSTED_ITEMS = [
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "Oslo"}},
    {"type": "code_interpreter_call", "id": "ci_1", "code": "1 + 1", "outputs": None},
    {"type": "image_generation_call", "id": "ig_1", "result": "AAAA"},
    {"type": "mcp_call", "id": "mcp_1", "name": "ask", "arguments": "{}", "server_label": "atlas"},
    {"type": "additional_tools", "role": "developer", "tools": []},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
]
HOSTED_BLOCKS = [
    {"type": "redacted_thinking", "data": "AAAA"},
    {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "Oslo"}},
    {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [{"encrypted_content": "AAAA"}]},
    {"type": "mcp_tool_use", "id": "mcp_1", "name": "ask", "server_name": "atlas", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "mcp_1", "content": "Cold"},
    {"type": "compaction", "content": None},
]


def assistant(*parts, **fields):
    return user(*parts) | {"role": "assistant"} | fields


def test_the_steps_of_hosted_tools_are_left_out_with_one_warning(scripted, server_log):
    left_out.warn_of_left_out_steps.cache_clear()
    for route, steps in (
        (RESPONSES, [*HOSTED_ITEMS, assistant("Cold.")]),
        (MESSAGES, [assistant(*HOSTED_BLOCKS, "Cold.")]),
    ):
        plain = prompt_of(scripted, route, [user("Oslo?"), assistant("Cold."), user("Why?")])
        assert prompt_of(scripted, route, [user("Oslo?"), *steps, user("Why?")]) == plain
    assert sum("hosted tool" in line for line in server_log) == 1


def test_a_message_of_an_unknown_type_is_not_left_out(scripted):
    assert "Why?" in prompt_of(scripted, RESPONSES, [user("Oslo?"), user("Why?") | {"type": "mesage"}])


@pytest.mark.parametrize(
    ("tool", "call", "result", "shown"),
    [
        ("shell", {"action": {"to": "Oslo"}}, {"call_id": "1", "output": [{"stdout": "Cold"}]}, '"stdout": "Cold"'),
        ("local_shell", {"action": {"to": "Oslo"}}, {"id": "1", "output": "Cold"}, "Cold"),
        ("apply_patch", {"operation": {"to": "Oslo"}}, {"call_id": "1", "status": "failed"}, "failed"),
        ("computer", {"actions": [{"to": "Oslo"}]}, {"call_id": "1", "output": {"type": "computer_screenshot"}}, NOTE),
    ],
)
def test_a_built_in_tool_that_the_client_ran_is_shown_as_a_function(scripted, tool, call, result, shown):
    steps = [{"type": f"{tool}_call", "call_id": "1"} | call, {"type": f"{tool}_call_output"} | result]
    prompt = prompt_of(scripted, RESPONSES, [user("Look."), *steps])
    assert re.search(f'"name": "{tool}".*"to": "Oslo".*>tool .*{shown}', prompt)


@pytest.mark.parametrize(
    ("route", "step", "shown"),
    [
        (RESPONSES, {"type": "compaction", "encrypted_content": "gAAAA"}, "A summary of the earlier conversation"),
        (MESSAGES, assistant({"type": "compaction", "content": "Oslo is cold."}), "Oslo is cold."),
        (CHAT, assistant(audio={"id": "audio_1"}), f"A recording {NOTE}"),
        (CHAT, assistant(audio={"id": "audio_1", "transcript": "Oslo is cold."}), "Oslo is cold."),
        (CHAT, assistant(tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1e999}'}}]), "1e999"),
    ],
)
def test_a_conversation_goes_on_after_what_another_provider_wrote(scripted, route, step, shown):
    assert shown in prompt_of(scripted, route, [user("Oslo?"), step, user("Why?")])


def test_a_function_call_is_a_tool_call_and_a_result_may_be_null(scripted):
    call = assistant(function_call={"name": "read", "arguments": "{}"})
    messages = [user("Look."), call, {"role": "function", "name": "read", "content": "Cold"}]
    assert prompt_of(scripted, CHAT, messages) == prompt_of(scripted, CHAT, tool_turn(CHAT, "Cold"))
    assert prompt_of(scripted, CHAT, tool_turn(CHAT, None)) == prompt_of(scripted, CHAT, tool_turn(CHAT, ""))


def test_a_deferred_tool_that_a_search_found_can_be_called(scripted):
    scripted.say('<tool_call>{"name": "clock", "arguments": {}}</tool_call>')
    tools = [{"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True}]
    messages = tool_turn(MESSAGES, [{"type": "tool_reference", "tool_name": "clock"}])
    (call,) = post(scripted, MESSAGES, messages, tools=tools, max_tokens=100).json()["content"]
    assert call["name"] == "clock"
    assert "The tool clock can now be called." in scripted.prompt


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_half_an_emoji_is_replaced(scripted, route):
    assert "🎉 \ufffd..." in prompt_of(scripted, route, tool_turn(route, "🎉 \ud83c..."))


@given(st.lists(st.sampled_from(["\ud83c", "\udf89", "🎉", "\\", "ud83c", '"', "é"])).map("".join))
def test_halves_are_replaced_as_pythons_codec_does_it(words):
    mended = words.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps(words).encode()) == mended


def test_claude_codes_billing_block_and_model_names_change_nothing(scripted):
    plain = prompt_of(scripted, MESSAGES, [user("Hi")], system="Be brief.")
    billing = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    for system in ([text(billing), text("Be brief.")], f"{billing}\nBe brief."):
        assert prompt_of(scripted, MESSAGES, [user("Hi")], system=system, model="claude-opus-5") == plain
    assert post(scripted, f"{MESSAGES}/count_tokens", [user("Hi")], model="claude-haiku-4-5").status_code == 200
    assert post(scripted, MESSAGES, [user("Hi")], model="other").status_code == 404


@pytest.mark.parametrize(
    ("kind", "words"), [("image", "Could not process image"), ("document", "Could not process PDF")]
)
def test_a_refusal_has_the_words_that_make_claude_code_drop_the_attachment(scripted, kind, words):
    assert words in post(scripted, MESSAGES, [user({"type": kind, "source": SOURCE})]).text


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_max_tokens_is_cut_to_the_context(scripted, route):
    prompt_of(scripted, route, [user("Hi")], max_tokens=10**7)
    job = scripted.engine.jobs[-1]
    assert len(job.prompt) + job.max_tokens == scripted.frontend.max_model_len


@pytest.mark.parametrize("words", [100, 10_000])
@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(scripted, monkeypatch, route, words):
    monkeypatch.setattr(scripted.frontend, "max_model_len", 64)
    error = post(scripted, route, [user("word " * words)]).json()["error"]
    tokens, most = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert int(tokens) > int(most) == 63
    assert "maximum context length is 64 tokens" in error["message"]
    assert route == MESSAGES or error["code"] == "context_length_exceeded"


def test_a_prompt_that_is_too_long_to_truncate_is_told_the_true_context(scripted, monkeypatch):
    monkeypatch.setattr(scripted.frontend, "max_model_len", 64)
    monkeypatch.setattr(generating, "MOST_TOKENISED", 100)
    error = post(scripted, CHAT, [user("word " * 10_000)], truncate_prompt_tokens=8).json()["error"]
    assert re.search("too long to truncate.* which is 64 tokens", error["message"])
