"""A real server of one rank, whose engine is slow, silent or stopped, or whose file descriptors are few."""

import json
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest

from tests.server.test_lifecycle import ENDLESS, FLAGS, SHORT, engine_of
from tests.support.server import HTTP, eventually, metrics, serving

PATIENCE = 2  # seconds
LONG = PATIENCE + 3
FILES = 256

# Both of the server's processes run this first. Calls through PyDLL keep the GIL, so no heartbeat is sent meanwhile.
HOOKS = f"""
import ctypes, resource, signal
import snugllm.spec.commands

snugllm.spec.commands.PATIENCE = {PATIENCE}
signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).sleep({LONG}))
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES // 2}, {FILES}))
"""


@contextmanager
def impatient_server(model, folder):
    (folder / "sitecustomize.py").write_text(HOOKS)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
            server = stack.enter_context(serving(model, *FLAGS, "--device", "cpu"))
        yield server


@pytest.fixture(scope="module")
def server(small_moe, tmp_path_factory):
    with impatient_server(small_moe, tmp_path_factory.mktemp("hooks")) as running:
        yield running


def assert_serves(server):
    assert len(server.client.completions.create(**SHORT).choices[0].token_ids) == SHORT["max_tokens"]
    assert HTTP.get(f"{server.url}/health").status_code == 200


def test_native_code_that_keeps_the_gil_is_no_stall(server):
    engine_of(server).send_signal(signal.SIGUSR1)
    assert_serves(server)


def test_processes_that_were_suspended_together_go_on(server):
    processes = [psutil.Process(server.process.pid), engine_of(server)]
    for process in processes:
        process.suspend()
    time.sleep(LONG)
    for process in processes:
        process.resume()
    assert_serves(server)


def test_sigterm_to_the_engine_alone_is_ignored(server):
    engine_of(server).terminate()
    assert_serves(server)


def test_idle_connections_cannot_use_up_the_file_descriptors(server):
    address = ("127.0.0.1", server.client.base_url.port)
    with ExitStack() as stack:
        for _ in range(2 * FILES):
            stack.enter_context(socket.create_connection(address, timeout=60))
        newcomer = stack.enter_context(socket.create_connection(address, timeout=60))
        body = json.dumps(SHORT)
        newcomer.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert b" 200 " in newcomer.recv(100)
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (FILES, FILES)


def test_when_the_engine_is_stopped_requests_get_503_and_the_server_exits(small_moe, tmp_path):
    with impatient_server(small_moe, tmp_path) as server, ThreadPoolExecutor(1) as pool:
        engine = engine_of(server)
        whole = pool.submit(server.client.completions.create, **ENDLESS, timeout=60)
        eventually(lambda: metrics(server.url)["num_requests_running"])
        engine.suspend()
        try:
            with pytest.raises(openai.InternalServerError, match="stopped or frozen") as caught:
                whole.result()
            assert caught.value.status_code == 503
            assert server.process.wait(60) == 1
            assert not engine.is_running()
            assert "The engine has stalled" in server.log.result()
        finally:
            if engine.is_running():
                engine.kill()
