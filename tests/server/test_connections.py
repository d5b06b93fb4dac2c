"""What a client may send beside a body, and for how long. The engine is scripted."""

import http.client
import json
import re
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from snugllm.server import limits
from snugllm.spec.sizes import KIB, MIB
from tests.server.conftest import KEY
from tests.support.server import eventually

BOUND = 20  # seconds, which only keep a failure from hanging
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHUNKED = "Transfer-Encoding: chunked"


def head(line, *headers, key=KEY):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", f"x-api-key: {key}", *headers, "", ""]).encode()


def completion(**fields):
    body = json.dumps({"prompt": "Hi", **fields}).encode()
    return head("POST /v1/completions", f"Content-Length: {len(body)}") + body


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=BOUND)


def read_reply(client):
    reply = http.client.HTTPResponse(client)
    reply.begin()
    return reply.status, reply.read()


def read_until_closed(client, drip=b""):
    """Sends `drip` a hundred times a second meanwhile."""
    received = b""
    deadline = time.monotonic() + BOUND
    with suppress(ConnectionError):
        while True:
            assert time.monotonic() < deadline, "The server kept the connection."
            if not select.select([client], [], [], 0.01)[0]:
                with suppress(ConnectionError):  # A last reply may still be there to read.
                    client.sendall(drip)
            elif data := client.recv(MIB):
                received += data
            else:
                break
    return received


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", received)]


def flood(client, piece, most):
    """Says whether the server hung up before it had been sent `most` bytes."""
    block = piece * (64 * KIB // len(piece) + 1)
    try:
        for _ in range(most // len(block)):
            client.sendall(block)
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(
    ("start", "drip", "expected"),
    [
        pytest.param(b"", b"", [], id="nothing"),
        pytest.param(b"GET /health HTTP/1.1\r\n", b"", [408], id="half a head"),
        pytest.param(b"GET /health HTTP/1.1\r\nCookie: ", b"a", [408], id="headers"),
        pytest.param(b"", b"\r\n", [408], id="blank lines"),
        pytest.param(HEALTH, b"\r\n", [200, 408], id="blank lines after a request"),
        pytest.param(HEALTH + b"GET /health HTTP/1.1\r\nCookie: ", b"a", [200, 408], id="a second request"),
        pytest.param(head("POST /tokenize", CHUNKED) + b"0\r\nA: ", b"a", [408], id="trailers"),
        pytest.param(head("POST /tokenize", CHUNKED) + b"1;", b"a", [408], id="an extension"),
        pytest.param(head("POST /tokenize", CHUNKED, key="") + b"0\r\nA: ", b"a", [401], id="trailers, no key"),
        pytest.param(head("POST /tokenize", "Content-Length: 99999", key=""), b"a", [401], id="a body, no key"),
        pytest.param(head("POST /tokenize", f"Content-Length: {10**12}"), b"a", [413], id="a body that is too large"),
        pytest.param(head("POST /nowhere", CHUNKED), b"1\r\na\r\n", [404], id="a body for no route"),
        pytest.param(head("GET /health", CHUNKED), b"1\r\na\r\n", [200], id="a body that is not read"),
    ],
)
def test_a_request_that_never_ends_loses_its_connection(scripted, monkeypatch, start, drip, expected):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    with connect(scripted) as client:
        client.sendall(start)
        assert statuses(read_until_closed(client, drip)) == expected


def test_a_connection_goes_idle_when_a_refused_body_ends(scripted, monkeypatch):
    monkeypatch.setattr(scripted.server.config, "timeout_keep_alive", 0.5)
    with connect(scripted) as client:
        client.sendall(head("POST /tokenize", "Content-Length: 2", key=""))
        assert read_reply(client)[0] == 401
        client.sendall(b"{}")
        assert read_until_closed(client) == b""


@pytest.mark.parametrize(
    ("start", "piece", "most"),
    [
        pytest.param(b"", b"\r\n", 32 * MIB, id="blank lines"),
        pytest.param(head("POST /tokenize", CHUNKED) + b"0\r\n", b"A: " + b"a" * 99 + b"\r\n", 32 * MIB, id="trailers"),
        pytest.param(head("POST /tokenize", CHUNKED, key="") + b"0\r\nA: ", b"a", 32 * MIB, id="one trailer, no key"),
        pytest.param(head("POST /tokenize", CHUNKED), b"1;" + b"a" * 999 + b"\r\n \r\n", 32 * MIB, id="extensions"),
        pytest.param(head("POST /tokenize", f"Content-Length: {10**12}", key=""), b"a", 128 * MIB, id="a body, no key"),
    ],
)
def test_a_flood_is_cut_off(scripted, start, piece, most):
    with connect(scripted) as client:
        client.sendall(start)
        assert flood(client, piece, most)


@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 431), (30 * KIB, 431)])
def test_a_head_that_comes_at_once_is_held_to_the_limit(scripted, excess, status):
    with connect(scripted) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(limits.LONGEST_HEAD + excess - 4, b"a") + b"\r\n\r\n")
        assert read_reply(client)[0] == status


def test_too_many_headers_are_refused_in_the_shape_of_the_api(scripted):
    with connect(scripted) as client:
        client.sendall(head("POST /v1/messages", *["a: b"] * 1000))
        status, body = read_reply(client)
    assert status == 431
    assert json.loads(body)["type"] == "error"
    assert "1,000 headers" in json.loads(body)["error"]["message"]


def test_a_trailer_does_not_pass_for_a_header(scripted):
    with connect(scripted) as client:
        client.sendall(head("GET /version", CHUNKED, key="") + f"0\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode())
        assert read_reply(client)[0] == 401


def test_a_body_may_come_in_chunks_of_one_byte_with_trailers(scripted):
    body = json.dumps({"prompt": "Hi"}).encode().ljust(40 * KIB)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    with connect(scripted) as client:
        client.sendall(head("POST /v1/completions", CHUNKED) + chunks + b"0\r\nChecksum: 1\r\n\r\n")
        assert json.loads(read_reply(client)[1])["choices"][0]["text"] == "Hello"


def test_a_client_that_sends_all_of_a_refused_body_first_gets_its_reply(scripted):
    with connect(scripted) as client:
        client.sendall(head("POST /tokenize", f"Content-Length: {20 * MIB}", key="") + bytes(20 * MIB))
        assert read_reply(client)[0] == 401
        client.sendall(HEALTH)
        assert read_reply(client)[0] == 200


def test_slow_answers_slow_bodies_and_kept_connections_outlast_the_time_for_headers(scripted, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    scripted.say("", end=False)
    with connect(scripted) as waiting, connect(scripted) as kept, connect(scripted) as uploading:
        waiting.sendall(completion() + b"\r\nGET /hea")
        kept.sendall(HEALTH)
        uploading.sendall(head("POST /tokenize", "Content-Length: 45"))
        assert read_reply(kept)[0] == 200
        for byte in b'{"prompt": "Hi"}'.ljust(45):
            uploading.sendall(bytes([byte]))
            time.sleep(0.05)
        assert read_reply(uploading)[0] == 200
        kept.sendall(HEALTH)
        assert read_reply(kept)[0] == 200
        assert len(scripted.engine.open) == 1
        assert not select.select([waiting], [], [], 0)[0]


def test_pipelined_requests_are_all_answered_in_order(scripted):
    requests = (HEALTH * 40 + head("GET /nowhere") + completion()) * 50
    with connect(scripted) as client:
        client.sendall(requests + head("GET /version", "Connection: close"))
        assert statuses(read_until_closed(client)) == ([200] * 40 + [404, 200]) * 50 + [200]


def test_pipelined_requests_do_not_pile_up(scripted):
    with connect(scripted) as client:
        client.sendall(HEALTH * 2000)
        assert client.recv(1)
        assert max(len(each.pipeline) for each in list(scripted.server.server_state.connections)) < 200


def test_a_client_that_leaves_with_a_request_pipelined_stops_the_running_one(scripted):
    scripted.say("", end=False)
    with connect(scripted) as client:
        client.sendall(completion() + HEALTH)
        eventually(lambda: scripted.engine.open)
    eventually(lambda: not scripted.engine.open)


def test_idle_connections_make_way_and_busy_ones_stay(start_scripted, monkeypatch):
    monkeypatch.setattr("snugllm.server.limits.MOST_SPARE_CONNECTIONS", 0)
    with start_scripted(max_queued_requests=0) as server, ExitStack() as stack:
        server.say("", end=False)

        def occupy(count):
            client = stack.enter_context(connect(server))
            client.sendall(completion())
            eventually(lambda: len(server.engine.open) == count)

        occupy(1)
        idle = [stack.enter_context(connect(server)) for _ in range(3)]
        for count, longest_idle in enumerate(idle, 2):
            occupy(count)
            assert read_until_closed(longest_idle) == b""
        assert read_until_closed(stack.enter_context(connect(server))) == b""
        assert len(server.engine.open) == 4


H2C = ("Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA")


@pytest.mark.parametrize("is_chunked", [False, True], ids=["sized", "chunked"])
@pytest.mark.parametrize("piece", [1, MIB], ids=["bytewise", "at once"])
def test_an_offer_of_http2_is_passed_over_and_the_requests_are_served(scripted, is_chunked, piece):
    body = json.dumps({"prompt": "Hi"}).encode()
    framing = f"Content-Length: {len(body)}"
    if is_chunked:
        framing = CHUNKED
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    sent = head("POST /v1/completions", "Connection: Upgrade, HTTP2-Settings", *H2C, framing) + body
    sent += head("GET /health", "Connection: Upgrade", *H2C)
    sent += head("POST /v1/completions", "Connection: Upgrade, close", *H2C, framing) + body
    with connect(scripted) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece):
            client.sendall(sent[start : start + piece])
        received = read_until_closed(client)
    assert statuses(received) == [200, 200, 200]
    assert received.count(b'"text":"Hello"') == 2


def test_a_request_for_a_tunnel_is_refused(scripted):
    with connect(scripted) as client:
        client.sendall(head("CONNECT /health", "Connection: Upgrade", *H2C))
        assert read_reply(client)[0] == 405
