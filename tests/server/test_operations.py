"""The key, the limits, slow clients and stopping. The engine is scripted."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat

import anthropic
import httpx
import openai
import pytest

from snugllm.server import limits
from snugllm.server.metrics import Metrics
from snugllm.spec.messages import Load, frame
from tests.support.scripted import LIMITS
from tests.support.server import eventually
from tests.support.tools import TOOLS

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
TEXT = {"model": "m", "prompt": "Hi"}


@contextmanager
def raw_request(scripted, body, length=None):
    """From a client that reads only when the test does."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", scripted.port))
        head = f"x-api-key: {scripted.openai.api_key}\r\nContent-Length: {length or len(body)}\r\nConnection: close"
        client.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n{body}".encode())
        with client.makefile("rb") as reply:
            yield reply


def test_only_health_is_open_without_the_key(scripted):
    def status(method, route, key):
        return scripted.http.request(method, route, headers={"x-api-key": key}, json={}).status_code

    for route in ("/v1/models", "/metrics", "/version", "/server_info", "/model_info", "/get_server_info"):
        assert (status("GET", route, "wrong"), scripted.http.get(route).status_code) == (401, 200)
    for route in (
        "/v1/completions",
        "/v1/messages",
        "/v1/responses",
        "/tokenize",
        "/detokenize",
        "/reset_prefix_cache",
        "/health/",
    ):
        assert status("POST", route, "") == status("POST", route, "é".encode()) == 401
    assert status("GET", "/health", "") == status("GET", "/health_generate", "") == 200
    assert scripted.openai.api_key not in scripted.http.get("/server_info").text
    with pytest.raises(openai.AuthenticationError):
        scripted.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        scripted.anthropic.with_options(api_key="wrong").messages.create(**CHAT)


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"metadata": nested(100)}, "100 levels"),
        ({"tools": [{"function": {"name": "f", "parameters": nested(65)}}]}, "64 levels"),
        ({"tools": TOOLS * 513}, "1024 tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "fly"}}}, "'fly'"),
        ({"stop": ["a"] * 65}, "64 items"),
        ({"stop": "a" * 1025}, "1024 characters"),
        ({"n": 9}, "8 answers"),
        ({"logit_bias": {"400": 1}}, "0 to 399"),
        ({"logit_bias": {"1": 101}}, "-100 and 100"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1024 tokens"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"regex": "(", "stream": True}, "unclosed group"),
        ({"regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "needs a function"),
    ],
)
def test_what_is_over_a_limit_or_malformed_gets_400_with_the_cause(scripted, fields, cause):
    reply = scripted.http.post("/v1/chat/completions", json=CHAT | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_extremes_that_only_some_json_parsers_allow(scripted):
    call = {"function": {"name": "f", "arguments": {"a": "HUGE"}}}
    for fields in ({"messages": [{"role": "assistant", "tool_calls": [call]}]}, {"guided_json": "[" * 5000}):
        raw = json.dumps(CHAT | fields).replace('"HUGE"', "1e999")
        assert scripted.http.post("/v1/chat/completions", content=raw).status_code == 400
    scored = {"prompt": [1] * 100_000, "echo": True, "logprobs": 20}
    assert "log-probabilities" in scripted.http.post("/v1/completions", json=scored).text


def test_headers_that_never_end_are_refused(scripted):
    with socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(limits.LONGEST_HEAD + 1, b"a"))
        assert b"431" in client.recv(100)


def test_a_body_that_is_too_large_or_never_comes_is_not_waited_for(scripted, monkeypatch):
    with raw_request(scripted, "{", length=10**12) as reply:
        assert b"413" in reply.readline()
    monkeypatch.setattr(scripted.service, "_largest_body", 1000)
    assert scripted.http.post("/v1/completions", content=iter([b" " * 600] * 2)).status_code == 413
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.01)
    with raw_request(scripted, "{", length=2) as reply:
        assert b"408" in reply.readline()


@pytest.mark.parametrize(("requests", "n"), [(8, 1), (2, 4)])
def test_a_full_queue_gets_429_until_a_client_leaves(scripted, requests, n):
    scripted.say("", end=False)
    with ExitStack() as clients:
        for _ in range(requests):
            clients.enter_context(raw_request(scripted, json.dumps(TEXT | {"n": n})))
        eventually(lambda: len(scripted.engine.open) == 8)
        with pytest.raises(openai.RateLimitError) as caught:
            scripted.openai.chat.completions.create(**CHAT, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert scripted.http.get("/health").status_code == 200
    scripted.say("Hello")
    eventually(lambda: scripted.http.post("/v1/completions", json=TEXT).status_code == 200)


def test_a_client_that_does_not_read_stalls_nobody_and_is_dropped(scripted, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_BACKLOG", 2000)
    monkeypatch.setattr(scripted.service, "model_name", "m" * 4000)  # Large events soon fill the sockets.
    scripted.engine.script = lambda job: repeat(65)
    jobs = len(scripted.engine.jobs)
    with raw_request(scripted, json.dumps({"prompt": "Hi", "stream": True, "max_tokens": 1_000_000})) as reply:
        eventually(lambda: len(scripted.engine.jobs) > jobs)
        assert scripted.http.post("/v1/completions", json={"prompt": "Hi"}).json()["usage"]["completion_tokens"] == 16
        eventually(lambda: not scripted.engine.open)
        assert b"tokens behind" in reply.read()[-500:]


def test_tokenising_a_prompt_pauses_no_other_request(scripted, monkeypatch):
    encode, started, may_finish = scripted.frontend.encode, threading.Event(), threading.Event()

    def slowly(text, **settings):
        if text == "huge":
            started.set()
            assert may_finish.wait(60)
        return encode(text, **settings)

    monkeypatch.setattr(scripted.frontend, "encode", slowly)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(scripted.openai.completions.create, model="m", prompt="huge")
        started.wait(60)
        assert "".join(each.choices[0].text for each in scripted.openai.completions.create(**TEXT, stream=True))
        may_finish.set()
        assert huge.result().choices[0].text == "Hello"


def test_requests_that_outlast_the_drain_get_an_error(start_scripted, scripted):
    with start_scripted(shutdown_timeout=0) as server:
        server.say("Hello", end=False)
        with scripted.anthropic.with_options(base_url=server.url).messages.create(**CHAT, stream=True) as stream:
            next(stream)
            server.server.should_exit = True
            with pytest.raises(anthropic.APIStatusError, match="stopping"):
                list(stream)


def test_health_fails_once_the_engine_has_or_makes_no_token(start_scripted, monkeypatch):
    monkeypatch.setattr("snugllm.server.operations._PROBE_SECONDS", 0.01)
    with start_scripted() as server, httpx.Client(base_url=server.url) as client:
        assert [client.get(route).status_code for route in ("/health", "/health_generate")] == [200, 503]
        server.service.engine.fail("It died.")
        reply = client.get("/health")
        assert (reply.status_code, reply.json()["error"]["message"]) == (503, "It died.")


def test_the_status_line_is_silent_while_nothing_happens():
    metrics = Metrics("m", LIMITS)
    metrics.load = Load(running=2, waiting=1, held_pages=LIMITS.pages // 4, prompt_tokens=10, cached_tokens=5)
    assert "2 running, 1 waiting, KV cache 25% full" in metrics.status()
    metrics.load = Load(prompt_tokens=10, cached_tokens=5)
    assert "0 running" in metrics.status()
    assert metrics.status() is None


def test_the_engine_is_not_sent_the_key(scripted):
    assert scripted.engine.start.model
    assert scripted.openai.api_key.encode() not in frame(scripted.engine.start)


def test_drafts_show_in_the_metrics_and_the_status():
    metrics = Metrics("m", LIMITS)
    metrics.load = Load(generated_tokens=30, drafted_rows=10, draft_tokens=20, accepted_by_position=(6, 3))
    lines = metrics.exposition().decode().splitlines()
    assert 'vllm:spec_decode_num_draft_tokens_total{model_name="m"} 20.0' in lines
    assert 'vllm:spec_decode_num_accepted_tokens_total{model_name="m"} 9.0' in lines
    assert 'vllm:spec_decode_num_accepted_tokens_per_pos_total{model_name="m",position="1"} 3.0' in lines
    assert "(45% of 20 drafts accepted)" in metrics.status()
