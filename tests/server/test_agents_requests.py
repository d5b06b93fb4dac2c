"""Requests in the shapes that Claude Code and opencode send are served. tests/agents runs the real programs."""

import json

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}
CALL = '<tool_call>{"name": "read", "arguments": {"path": "notes.txt"}}</tool_call>'


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def claude_code(question, conversation, *later):
    return {
        "model": "claude-opus-5",
        "max_tokens": 128000,
        "metadata": {"user_id": json.dumps({"session_id": conversation})},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.358.{conversation}; cc_entrypoint=sdk-cli;"),
            text("You are an agent.", cache_control={"type": "ephemeral"}),
        ],
        "tools": [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [text(question)]},
            {"role": "system", "content": [text("The platform is Linux.")]},
            *later,
        ],
    }


def test_claude_codes_next_turn_has_its_call_and_the_result(scripted):
    def ask(*later):
        request = claude_code("Read the notes.", "79a", *later)
        known = {name: request.pop(name) for name in ("model", "max_tokens", "messages")}
        with scripted.anthropic.messages.stream(**known, extra_body=request, extra_query={"beta": "true"}) as events:
            return events.get_final_message()

    scripted.say(f"I should read.</think>{CALL}")
    first = ask()
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "read", {"path": "notes.txt"})
    scripted.say("</think>It is teal.")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "colour = teal"}
    second = ask({"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert second.content[-1].text == "It is teal."
    assert scripted.prompt.index("notes.txt") < scripted.prompt.index("colour = teal")


def test_claude_codes_conversations_are_the_same_up_to_their_questions(scripted):
    starts = set()
    for question, conversation in (("Read the notes.", "79a"), ("Fix the build.", "c04")):
        assert scripted.http.post("/v1/messages", json=claude_code(question, conversation)).status_code == 200
        starts.add(scripted.prompt.partition(question)[0])
    (start,) = starts
    assert "The platform is Linux." in start


def test_other_clients_system_messages_stay_where_they_are(scripted):
    scripted.http.post("/v1/messages", json=claude_code("Read the notes.", "79a") | {"system": "Be brief."})
    assert scripted.prompt.index("Read the notes.") < scripted.prompt.index("The platform is Linux.")


def test_opencode_may_ask_for_more_tokens_than_the_context_has(scripted, monkeypatch):
    monkeypatch.setattr(scripted.frontend, "max_model_len", 1024)
    scripted.say(CALL)
    with scripted.openai.chat.completions.stream(
        model="m",
        max_tokens=32000,
        messages=[{"role": "system", "content": "You are opencode."}, {"role": "user", "content": "Read the notes."}],
        tools=[{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}],
        tool_choice="auto",
        stream_options={"include_usage": True},
    ) as events:
        (call,) = events.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("read", {"path": "notes.txt"})
