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
        assert json.loads(line.partition("reason=")[2]) == reply.json()["error"]["message"]


def test_a_stream_that_its_client_leaves_says_so(scripted, server_log):
    scripted.say("Hello", end=False)
    with scripted.http.stream("POST", "/v1/messages", json=ASK | {"stream": True}) as reply:
        next(reply.iter_lines())
    assert line_of(reply, server_log).endswith('reason="The client left."')


def test_probes_that_succeed_are_not_logged(scripted, server_log):
    scripted.http.get("/health")
    line_of(scripted.http.get("/version"), server_log)
    assert not any("/health" in line for line in server_log)
