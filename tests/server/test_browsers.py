"""Which web pages may call the server, and which names it answers to. The engine is scripted."""

import asyncio
import socket

import httpx
import pytest

from snugllm.server.admission.browsers import Binding
from snugllm.server.app import make_app
from snugllm.spec.server_options import ServerOptions

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
LISTED = "https://chat.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def keyless(start_scripted):
    with start_scripted() as server, httpx.Client(base_url=server.url, timeout=60) as server.http:
        server.say("Hello")
        yield server


@pytest.fixture
def ask(keyless):
    """Sends a request to an app that has other options, or is bound elsewhere, without a socket."""

    def ask(headers, method="GET", route="/v1/models", bound=("127.0.0.1", "127.0.0.1"), at="127.0.0.1", **options):
        app = make_app(keyless.service, "m", ServerOptions.parse(**options), Binding(*bound))
        request = httpx.Request(method, f"http://{at}:8000{route}", headers=headers)
        return asyncio.run(read(httpx.ASGITransport(app), request))

    async def read(transport, request):
        reply = await transport.handle_async_request(request)
        await reply.aread()
        return reply

    return ask


@pytest.mark.parametrize(
    "origin",
    ["https://other.example", "null", "", "http://localhost:3000", "http://127.0.0.1.other.example", "app://notes"],
)
def test_with_no_key_a_foreign_page_is_refused(keyless, origin):
    jobs = len(keyless.engine.jobs)
    for route in ("/v1/chat/completions", "/v1/messages", "/reset_prefix_cache"):
        reply = keyless.http.post(route, json=CHAT, headers={"Origin": origin, "Content-Type": "text/plain"})
        assert reply.status_code == 403
        assert "--allowed-origins" in reply.json()["error"]["message"]
        assert (reply.json().get("type") == "error") == (route == "/v1/messages")
        assert "access-control-allow-origin" not in reply.headers
    preflight = keyless.http.options("/v1/chat/completions", headers={"Origin": origin, **PREFLIGHT})
    assert preflight.status_code == 403
    assert len(keyless.engine.jobs) == jobs


@pytest.mark.parametrize(
    "host",
    [
        "other.example:8000",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "localhost:1@other",
        "10.0.0.1",
        "[::",
    ],
)
def test_with_no_key_on_loopback_a_foreign_host_is_refused(keyless, host):
    for route in ("/v1/models", "/health", "/health_generate"):
        for origin in ({}, {"Origin": f"http://{host}"}):
            reply = keyless.http.get(route, headers={"Host": host, **origin})
            assert reply.status_code == 403
            assert "--allowed-hosts" in reply.json()["error"]["message"]


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:1", "127.0.0.1:9", "127.8.9.10", "[::1]:8000"])
def test_loopback_has_its_own_names_with_any_port(keyless, host):
    for origin in ({}, {"Origin": f"http://{host.lower()}"}):
        assert keyless.http.post("/v1/chat/completions", json=CHAT, headers={"Host": host, **origin}).is_success


def test_a_probe_may_leave_the_host_out(keyless):
    with socket.create_connection(("127.0.0.1", keyless.port), timeout=60) as client:
        client.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b" 200 " in client.recv(100)


@pytest.mark.parametrize(
    ("site", "destination", "status"),
    [
        ("cross-site", "image", 403),
        ("same-site", "script", 403),
        ("cross-site", "iframe", 403),
        ("cross-site", "document", 200),
        ("none", "document", 200),
    ],
)
def test_a_page_may_link_to_the_server_but_not_embed_it(keyless, site, destination, status):
    headers = {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": destination}
    assert keyless.http.get("/health_generate", headers=headers).status_code == status


def test_a_server_with_a_key_takes_any_origin_and_host(scripted):
    headers = {"Origin": "https://other.example", "Host": "proxy.example", "Sec-Fetch-Site": "cross-site"}
    reply = scripted.http.post("/v1/chat/completions", json=CHAT, headers=headers)
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("key", [None, "a-key"])
def test_a_listed_page_can_read_every_reply(start_scripted, key):
    with (
        start_scripted(api_key=key, allowed_origins="HTTPS://Chat.Example:443/", allowed_hosts="b.example") as server,
        httpx.Client(base_url=server.url, headers={"Origin": LISTED}, timeout=60) as page,
    ):
        server.say("Hello")
        preflight = page.options("/v1/messages", headers=PREFLIGHT | {"Access-Control-Request-Private-Network": "true"})
        assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
        assert "POST" in preflight.headers["access-control-allow-methods"]
        without_key = page.get("/v1/models")
        page.headers["x-api-key"] = "a-key"
        replies = [
            preflight,
            without_key,
            page.post("/v1/chat/completions", json=CHAT | {"stream": True}),
            page.post("/v1/messages", json={}),
            page.get("/nowhere"),
            page.get("/version", headers={"Host": "other.example"}),
        ]
        assert [reply.status_code for reply in replies] == [200, 401 if key else 200, 200, 400, 404, 403]
        assert [reply.headers["access-control-allow-origin"] for reply in replies] == [LISTED] * len(replies)

        other = page.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers={"Origin": f"{LISTED}:444"})
        assert other.status_code == (200 if key else 403)
        assert "access-control-allow-origin" not in other.headers


def test_a_star_allows_every_page_but_no_other_host(ask):
    reply = ask({"Origin": "null"}, allowed_origins='["*"]')
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
    assert ask({"Host": "other.example"}, allowed_origins="*").status_code == 403


def test_listed_hosts_and_the_bound_name_add_to_those_of_loopback(ask):
    settings = {"allowed_hosts": ["LLM.example:443", "*.team.example"], "bound": ("Desk", "127.0.1.1")}
    for host in ("llm.example:8443", "a.team.example", "desk:8000", "localhost"):
        assert ask({"Host": host}, **settings).status_code == 200
    for host in ("a.llm.example", "otherteam.example"):
        assert ask({"Host": host}, **settings).status_code == 403


def test_a_page_behind_the_same_proxy_is_the_servers_own_if_its_host_is_listed(ask):
    headers = {"Host": "chat.example", "Origin": LISTED}
    assert ask(headers, allowed_hosts="chat.example").status_code == 200
    assert ask({"Host": "chat.example"}, allowed_hosts="*").status_code == 200
    assert ask(headers, allowed_hosts="*").status_code == 403


def test_on_a_network_any_host_will_do_unless_some_are_listed(ask):
    settings = {"bound": ("0.0.0.0", "0.0.0.0"), "at": "192.0.2.1"}
    assert ask({"Host": "node.example"}, **settings).status_code == 200
    assert ask({"Origin": "http://192.0.2.1:8000"}, **settings).status_code == 200
    rebound = ask({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, **settings)
    assert "--allowed-origins" in rebound.json()["error"]["message"]
    assert ask({"Host": "node.example"}, allowed_hosts="llm.example", **settings).status_code == 403
    assert ask({}, route="/health", allowed_hosts="llm.example", **settings).status_code == 200
