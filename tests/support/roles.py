"""A prefill and a decode node on loopback, and the real router in front of them."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import openai

from tests.support.server import HTTP, Server, eventually, serving

# What the router adds to a request for a prefill node.
FOR_PREFILL = {"max_tokens": 1, "min_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}


@contextmanager
def reserved_port():
    """Nobody else is given it, and a server that asks for it can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


@contextmanager
def two_nodes(model, *flags, prefill=(), decode=(), other_peers=()):
    with reserved_port() as port, ExitStack() as stack:
        peers = ",".join([*other_peers, f"http://127.0.0.1:{port}"])
        roles = [
            ("--role", "prefill", "--port", port, *prefill),
            ("--role", "decode", "--prefill-peers", peers, *decode),
        ]
        with ThreadPoolExecutor(2) as pool:
            nodes = list(pool.map(lambda role: stack.enter_context(serving(model, *flags, *role)), roles))
        yield nodes


@contextmanager
def router(prefill, decode):
    def is_ready():
        assert process.poll() is None, "The router ended before it was ready."
        with suppress(httpx.TransportError):
            return HTTP.get(f"{url}/health").is_success

    with reserved_port() as port, reserved_port() as metrics_port:
        url = f"http://127.0.0.1:{port}"
        command = [
            sys.executable,
            "-m",
            "vllm_router.launch_router",
            "--vllm-pd-disaggregation",
            "--log-level",
            "error",
        ]
        command += ["--prefill", prefill.url, "--decode", decode.url, "--port", port, "--prometheus-port", metrics_port]
        with subprocess.Popen(command) as process:
            try:
                eventually(is_ready)
                with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
                    yield Server(process, url, client)
            finally:
                process.kill()


def post(server, body, route="/v1/completions"):
    return HTTP.post(server.url + route, json=body)


def prefilled(prefill, body):
    """The request for decode, as the router makes it."""
    return body | {"kv_transfer_params": post(prefill, body | FOR_PREFILL).json()["kv_transfer_params"]}
