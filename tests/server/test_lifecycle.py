"""Clients that leave, an engine that dies, and a server that is told to stop."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from snugllm.server.engine_process import engine_process
from tests.support.server import SNUG, eventually, idle_metrics, serving, unusual_lines

# One request can fill the pool, and would then keep the one slot for far longer than a client waits.
FLAGS = (
    *("--skip-tokenizer-init", "--served-model-name", "m", "--max-num-seqs", "1", "--max-model-len", "200000"),
    *("--kv-cache-tokens", "200000", "--hf-overrides", '{"max_position_embeddings": 200000}'),
)
ENDLESS = {"model": "m", "prompt": [1, 2, 3], "max_tokens": 199000}
SHORT = ENDLESS | {"max_tokens": 5}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, small_moe):
    with serving(small_moe, *FLAGS, "--device", request.param) as running:
        yield running


def engine_of(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


def test_a_client_that_leaves_frees_its_slot_and_sigterm_to_all_drains(server):
    def give_up(**fields):
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url}/v1/completions", json=ENDLESS | fields, timeout=0.5)

    with server.client.completions.create(**ENDLESS, stream=True) as decoding:
        next(decoding)
        give_up()  # queued
        give_up(stream=True)  # queued
    give_up()  # decoding, not streamed
    give_up(prompt=[1] * 190000, max_tokens=9000)  # in its prompt
    assert len(server.client.completions.create(**SHORT).choices[0].token_ids) == 5
    assert idle_metrics(server.url)["generation_tokens_total"] < ENDLESS["max_tokens"]

    engine = engine_of(server)
    with server.client.completions.create(**SHORT | {"max_tokens": 100}, stream=True) as draining:
        next(draining)
        engine.terminate()  # as systemd does
        server.process.terminate()
        assert len(list(draining)) == 99
    assert server.process.wait(60) == 0
    assert not engine.is_running()
    assert unusual_lines(server.log.result()) == []


def test_when_the_engine_dies_requests_fail_and_the_server_exits(server):
    with ThreadPoolExecutor(1) as pool:
        stream = server.client.completions.create(**ENDLESS, stream=True)
        next(stream)
        queued = pool.submit(server.client.completions.create, **ENDLESS)
        for _ in range(200):
            next(stream)
        engine_of(server).kill()
        with pytest.raises(openai.APIError, match="killed"):
            list(stream)
        assert isinstance(queued.exception(), openai.APIError)
    assert server.process.wait(60) == 1
    log = server.log.result()
    assert "killed" in log
    assert "Traceback" not in log


def test_the_engine_does_not_outlive_a_killed_server(small_moe):
    with serving(small_moe, *FLAGS, "--device", "cpu") as server:
        server.process.kill()
        assert server.log.result() == ""  # The engine shares this pipe, so its end is the engine's.


def test_an_engine_is_ended_if_start_up_is_cancelled_while_its_socket_opens(monkeypatch):
    async def cancelled(sock):
        raise asyncio.CancelledError

    async def start():
        async with engine_process():
            pass

    monkeypatch.setattr(asyncio, "open_unix_connection", cancelled)
    before = set(psutil.Process().children())
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(start())
    assert set(psutil.Process().children()) <= before


def test_sigterm_to_all_during_start_up_just_stops(small_moe):
    command = [*SNUG, "serve", str(small_moe), "--port", "0", *FLAGS, "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            (engine,) = eventually(psutil.Process(process.pid).children)
            engine.terminate()
            process.terminate()
            assert process.wait(60) == 0
            assert not engine.is_running()
            assert process.stderr.read() == ""
        finally:
            process.kill()


def test_the_engines_process_lacks_the_key_that_the_server_asks_for(small_moe, monkeypatch):
    monkeypatch.setenv("SNUG_API_KEY", "a-key-for-tests")
    with serving(small_moe, *FLAGS, "--device", "cpu") as server:
        assert httpx.get(f"{server.url}/version").status_code == 401
        assert httpx.get(f"{server.url}/version", headers={"x-api-key": "a-key-for-tests"}).status_code == 200
        assert "a-key-for-tests" not in engine_of(server).environ().values()
