"""Send costly requests to a real server under a cap on memory, while another client streams.

Each kind is sent at a tenth of its size and then whole. A row gives the status, the seconds until the reply, how far
the memory of the server's two processes rose, and the other client's longest wait for a token.
"""

import argparse
import json
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from snugllm.spec.sizes import GIB, MIB
from tests.support.server import serving
from tests.support.tokenisers import save_talker

Body = dict[str, Any]

CONTEXT = 32768
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


def schema_request(schema: Body, **fields: Any) -> Body:
    return CHAT | {"guided_json": schema} | fields


def chain(links: int) -> Body:
    definitions: Body = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(links)}
    return schema_request({"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"type": "integer"}}})


def optional_properties(count: int) -> Body:
    return schema_request({"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}})


def large_schema(size: int) -> Body:
    return schema_request({"enum": [f"{i:096}" for i in range(size // 100)]}, n=128)


def described_schema(size: int) -> Body:
    return schema_request({"type": "integer", "description": "a" * size}, n=128)


def nearly_matching_stops(length: int) -> Body:
    """The bias makes every token the first of the vocabulary, which is an exclamation mark."""
    stops = ["!" * (length - 4) + f"{i:04}" for i in range(64)]
    return CHAT | {"stop": stops, "logit_bias": {0: 100}, "max_tokens": 1200, "n": 2}


def prompt(size: int) -> Body:
    return CHAT | {"messages": [{"role": "user", "content": "true, or null " * (size // 14)}]}


def wrong_items(count: int) -> Body:
    return CHAT | {"messages": [{"role": "user", "content": [0] * count}]}


def scored_answers(tokens: int) -> Body:
    return CHAT | {"n": 128, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


# Each kind's request, and its full size.
KINDS: dict[str, tuple[Callable[[int], Body], int]] = {
    "chain of definitions": (chain, 50_000),
    "regex": (lambda size: CHAT | {"guided_regex": "(a|bc)*" * (size // 7)}, 60_000),
    "schema of values, n = 128": (large_schema, 4_000_000),
    "described schema, n = 128": (described_schema, 4_000_000),
    "prompt": (prompt, 4_000_000),
    "optional properties": (optional_properties, 10_000),
    "wrong items": (wrong_items, 1_000_000),
    "stop strings": (nearly_matching_stops, 1024),
    "log-probabilities": (scored_answers, 400),
    "answers": (lambda n: CHAT | {"n": n, "max_tokens": 64, "ignore_eos": True}, 128),
}


class Watch:
    """The server's peak memory, and the longest gap in a stream that it is sending."""

    def __init__(self, url: str, processes: list[psutil.Process]) -> None:
        self._url = url
        self._processes = processes
        self.restart()
        for work in (self._sample, self._stream):
            threading.Thread(target=work, daemon=True).start()

    def restart(self) -> None:
        self.before = self.peak = self._memory()
        self.longest_gap = 0.0

    def _memory(self) -> int:
        return sum(process.memory_info().rss for process in self._processes)

    def _sample(self) -> None:
        with suppress(psutil.Error):
            while True:
                self.peak = max(self.peak, self._memory())
                time.sleep(0.01)

    def _stream(self) -> None:
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True, "return_token_ids": True}
        latest = time.monotonic()
        with suppress(httpx.TransportError), httpx.Client(timeout=None) as client:
            while True:
                with client.stream("POST", f"{self._url}/v1/completions", json=body) as reply:
                    for _ in reply.iter_raw():
                        now = time.monotonic()
                        self.longest_gap = max(self.longest_gap, now - latest)
                        latest = now


@contextmanager
def capped_server(room: int) -> Iterator[tuple[str, Watch]]:
    """A small random model's server, each of whose processes may take `room` more bytes once it is ready."""
    flags = ["--device", "cpu", "--cpu-threads", "1", "--max-model-len", str(CONTEXT)]
    flags += ["--hf-overrides", json.dumps({"max_position_embeddings": CONTEXT})]
    with tempfile.TemporaryDirectory() as folder, serving(save_talker(Path(folder)), *flags) as server:
        front = psutil.Process(server.process.pid)
        processes = [front, *front.children()]
        for process in processes:
            cap = process.memory_info().data + room
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield server.url, Watch(server.url, processes)


def measure(client: httpx.Client, watch: Watch, body: Body) -> str:
    raw = json.dumps(body).encode()
    watch.restart()
    start = time.monotonic()
    reply = client.post("/v1/chat/completions", content=raw)
    seconds = time.monotonic() - start
    time.sleep(0.2)  # A gap shows when the next token comes.
    growth = (watch.peak - watch.before) / MIB
    reason = reply.json()["error"]["message"][:70] if reply.is_error else ""
    return f"{reply.status_code} {seconds:6.2f} s {growth:6.0f} MiB  gap {watch.longest_gap:5.2f} s  {reason}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies every size.")
    args = parser.parse_args()
    with capped_server(GIB) as (url, watch), httpx.Client(base_url=url, timeout=600) as client:
        client.post("/v1/chat/completions", json=optional_properties(1)).raise_for_status()
        for name, (make, full_size) in KINDS.items():
            for share in (0.1, 1):
                size = round(args.scale * share * full_size)
                print(f"{name:26} {size:9,}  {measure(client, watch, make(size))}", flush=True)


if __name__ == "__main__":
    main()
