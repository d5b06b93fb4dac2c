"""A costly request is refused before it is worked on, or holds up only its like. The engine is scripted."""

import json
import socket
import threading
import tracemalloc
from contextlib import ExitStack
from itertools import repeat

import pytest

from snugllm.spec.messages import Job, Update, frame
from snugllm.spec.sampling import TokenScore
from tests.support.server import eventually

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
WRONG = [0] * 200_000


def sent(scripted, body):
    """A client that has sent a request, and leaves when it is closed."""
    client = socket.create_connection(("127.0.0.1", scripted.port))
    raw = json.dumps(body)
    head = f"Host: localhost\r\nx-api-key: {scripted.openai.api_key}\r\nContent-Length: {len(raw)}"
    client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{raw}".encode())
    return client


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": WRONG}]}),
        ("chat/completions", {"guided_choice": WRONG}),
        ("chat/completions", {"structured_outputs": {"choice": WRONG}}),
        ("chat/completions", {"stop": WRONG}),
        ("chat/completions", {"stop_token_ids": WRONG}),
        ("chat/completions", {"logit_bias": dict.fromkeys(map("x{}".format, range(20_000)), "a")}),
        ("messages", {"stop_sequences": WRONG}),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "", "content": WRONG}]}]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_long_list_of_wrong_items_gets_one_complaint(scripted, route, fields):
    """A complaint for each item would take a kilobyte, and be made on the event loop."""
    raw = json.dumps(CHAT | fields).encode()
    tracemalloc.start()
    try:
        reply = scripted.http.post(f"/v1/{route}", content=raw)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.status_code == 400
    assert peak < 20 * len(raw)


def test_a_body_of_nothing_but_brackets_is_not_parsed(scripted):
    reply = scripted.http.post("/v1/chat/completions", json=CHAT | {"metadata": [[]] * 500_000})
    assert "500,000 opening brackets" in reply.json()["error"]["message"]


def test_only_so_many_tokens_are_counted_for_a_client(scripted, monkeypatch):
    monkeypatch.setattr(scripted.service, "most_counted", 1000)
    text = "1 2 3 " * 10_000
    for route, body in (
        ("/tokenize", {"prompt": text}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}),
        ("/detokenize", {"tokens": [1] * 1001}),
    ):
        assert "1,000 tokens" in scripted.http.post(route, json=body).json()["error"]["message"]


def test_a_request_ends_when_its_answers_have_too_many_log_probabilities(scripted, monkeypatch):
    def endlessly(job, _):
        return repeat(Update(job.request_id, 65, None, 0, TokenScore(-1.0, 1, {65: -1.0})))

    monkeypatch.setattr("snugllm.server.limits.MOST_ANSWER_SCORES", 100)
    monkeypatch.setattr(scripted.engine, "_answer", endlessly)
    reply = scripted.http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 1, "max_tokens": 1000, "n": 2})
    assert "100 log-probabilities" in reply.json()["error"]["message"]


def test_large_bodies_share_a_limit_that_spares_small_ones(scripted, monkeypatch):
    monkeypatch.setattr("snugllm.server.limits.ALL_BODIES", 150_000)
    large = {"prompt": "Hi", "metadata": "a" * 100_000}
    scripted.say("", end=False)
    with sent(scripted, large):
        eventually(lambda: scripted.engine.open)
        scripted.say("Hello")
        assert scripted.http.post("/v1/completions", json=large).status_code == 429
        assert scripted.http.post("/v1/completions", json=large | {"metadata": "a" * 60_000}).status_code == 200
    eventually(lambda: scripted.http.post("/v1/completions", json=large).status_code == 200)


def test_a_requests_prompt_and_grammar_are_written_and_sent_once(scripted, monkeypatch):
    sizes = []
    send = scripted.service.engine.send
    monkeypatch.setattr(
        scripted.service.engine, "send", lambda message: (sizes.append(len(frame(message))), send(message))
    )
    choices = [f"choice number {i}" for i in range(300)]
    body = {"prompt": [[300] * 5000, [301] * 5000], "n": 4, "max_tokens": 1, "guided_choice": choices, "seed": 1}
    scripted.http.post("/v1/completions", json=body).raise_for_status()
    jobs = scripted.engine.jobs[-8:]
    assert [job.prompt[0] for job in jobs] == [300] * 4 + [301] * 4
    assert len({job.sampling.seed for job in jobs}) == 4
    assert sum(sizes) < 2 * len(frame(Job(0, jobs[0].prompt, 1, grammar=jobs[0].grammar)))


def test_slow_grammars_hold_up_no_plain_request_and_are_dropped_when_their_clients_leave(scripted, monkeypatch):
    may_finish = threading.Event()
    begun = []

    def slowly(*_):
        begun.append(None)
        assert may_finish.wait(60)
        return "start: /a/"

    monkeypatch.setattr("snugllm.text.grammar.GrammarWriter.write", slowly)
    open_requests = scripted.server.server_state.tasks
    jobs = len(scripted.engine.jobs)
    try:
        with ExitStack() as clients:
            for _ in range(7):
                clients.enter_context(sent(scripted, {"prompt": "Hi", "guided_regex": "a"}))
            eventually(lambda: len(begun) >= 2 and len(open_requests) == 7)
            assert scripted.http.post("/v1/completions", json={"prompt": "Hi"}, timeout=20).status_code == 200
        eventually(lambda: not open_requests)
    finally:
        may_finish.set()
    assert scripted.http.post("/v1/completions", json={"prompt": "Hi", "guided_regex": "a"}).status_code == 200
    assert len(begun) == 3
    assert len(scripted.engine.jobs) == jobs + 2
