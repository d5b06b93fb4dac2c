import json
import re

import httpx
import pytest

from tests.support.server import eventually

ASK = {"messages": [{"role": "user", "content": "A secret"}], "max_tokens": 9}


def line_of(reply, log):
    (line,) = eventually(lambda: [line for line in log if f"id={reply.headers['x-request-id']} " in line])
    return line


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
def test_a_request_has_one_line_with_its_counts_and_no_text(scripted, server_log, route, stream):
    name = f"turn-{route}-{stream}"
    reply = scripted.http.post(route, json=ASK | {"stream": stream}, headers={"x-request-id": name})
    assert reply.headers["x-request-id"] == name
    answer = len(scripted.frontend.encode("Hello", add_special_tokens=False)) + 1
    counts = f"prompt={len(scripted.engine.jobs[-1].prompt)} cached=0 answer={answer}"
    times = r"first_token=[\d.]+s total=[\d.]+s"
    assert re.fullmatch(rf"[\d:]+ POST {route} 200 id={name} {counts} {times}", line_of(reply, server_log))


@pytest.mark.parametrize("given", ["", "two words", "a" * 129])
def test_an_id_is_made_if_none_can_be_used(scripted, given):
    reply = scripted.http.get("/version", headers={"x-request-id": given})
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_each_refusal_is_logged_with_its_reason(scripted, server_log):
    replies = {
        400: scripted.http.post("/v1/messages", json=ASK | {"max_tokens": 0}),
        401: httpx.get(f"{scripted.url}/v1/models"),
        404: scripted.http.get("/v1/models/two%0Alines"),
        405: scripted.http.get("/v1/messages"),
    }
    for status, reply in replies.items():
        line = line_of(reply, server_log)
        assert f" {status} id=" in line
        assert "\n" not in line
        reason = json.loads(line.partition("reason=")[2])
        assert re.fullmatch(".+".join(map(re.escape, reason.split("..."))), reply.json()["error"]["message"])
        assert reason.strip(".")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"stop": ["a secret", ""]}, "stop must hold strings that are not empty, not ..."),
        ({"tools": [{"description": "it's a secret " * 20}]}, "Each of tools must be ..."),
        ({"model": 'a "secret" that\'s \\'}, "The model ... is not served here. Ask for ...."),
        ({"model": "a secret " * 50}, "The model ..."),
        ({"guided_regex": "a secret("}, "Snug cannot follow the requested format..."),
        ({"guided_grammar": 'root ::= "a secret'}, "Snug cannot follow the requested format..."),
    ],
)
def test_what_a_refusal_quotes_is_not_logged(scripted, server_log, fields, reason):
    reply = scripted.http.post("/v1/chat/completions", json=ASK | fields)
    assert "secret" in reply.text
    line = line_of(reply, server_log)
    assert f'reason="{reason}' in line
    assert "secret" not in line


def test_what_a_template_says_of_the_messages_is_not_logged(scripted, server_log, monkeypatch):
    def refuse(messages, **_):
        raise ValueError(f"Cannot follow {messages[-1]['content']}")

    monkeypatch.setattr(scripted.frontend.tokenizer.template._backend, "apply_chat_template", refuse)
    reply = scripted.http.post("/v1/chat/completions", json=ASK)
    assert "A secret" in reply.text
    assert line_of(reply, server_log).endswith('reason="The chat template refused the messages..."')


def test_the_counts_of_a_prompt_that_is_too_long_are_logged(scripted, server_log, monkeypatch):
    monkeypatch.setattr(scripted.frontend, "max_model_len", 4)
    reply = scripted.http.post("/v1/chat/completions", json=ASK)
    assert reply.json()["error"]["message"] in line_of(reply, server_log)


def test_a_stream_that_its_client_leaves_says_so(scripted, server_log):
    scripted.say("Hello", end=False)
    with scripted.http.stream("POST", "/v1/messages", json=ASK | {"stream": True}) as reply:
        next(reply.iter_lines())
    assert line_of(reply, server_log).endswith('reason="The client left."')


def test_probes_that_succeed_are_not_logged(scripted, server_log):
    scripted.http.get("/health")
    line_of(scripted.http.get("/version"), server_log)
    assert not any("/health" in line for line in server_log)
