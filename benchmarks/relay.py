"""Streamed tokens a second through the HTTP process, held to one core, from an engine that costs nothing.

    python -m benchmarks.relay

Each token is detokenised with granite's tokeniser, parsed, timed for the metrics and sent as an event of its own.
In lock step, the engine waits until the clients have read the step before the last, so tokens seldom share a
write. Flat out, it may run 16 steps ahead, and they do. The engine and the clients run on another core.
"""

import argparse
import json
import multiprocessing
import os
import selectors
import socket
import time
from itertools import cycle

import msgspec
import uvloop

from snugllm.checkpoint.source import find_model
from snugllm.spec import messages
from snugllm.spec.messages import FRAME_HEADER, Jobs, Load, Update, Updates, frame
from snugllm.spec.options import Options
from snugllm.text.tokenizer import Tokenizer
from tests.support.scripted import LIMITS, serve_through
from tests.support.tools import TOOLS, for_anthropic, for_responses

MODEL, VOCAB = "ibm-granite/granite-3.1-1b-a400m-instruct", 49155
PROSE = " The night train to Bergen leaves at eleven and crosses the plateau before dawn."
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "max_tokens": 1_000_000}
RESPONSE = {"input": "Hello", "stream": True, "max_output_tokens": 1_000_000}
OPENING = '<tool_call>[{"name": "find_train", "arguments": {"to": "'
CASES = {  # route, request, and what the answer begins with
    "chat": ("/v1/chat/completions", CHAT, ""),
    "chat, in a call's arguments": ("/v1/chat/completions", CHAT | {"tools": TOOLS}, OPENING),
    "responses": ("/v1/responses", RESPONSE, ""),
    "responses, in a call": ("/v1/responses", RESPONSE | {"tools": for_responses(TOOLS)}, OPENING),
    "messages, with tools": ("/v1/messages", CHAT | {"tools": for_anthropic(TOOLS)}, ""),
}


def http_process(connection: socket.socket, listener: socket.socket, core: int) -> None:
    os.sched_setaffinity(0, {core})
    uvloop.run(serve_through(connection, listener, MODEL, Options(), lambda *_: None))


def measure(case: str, streams: int, tokens: int, core: int, tokenizer: Tokenizer) -> None:
    route, fields, opening = CASES[case]
    engine, theirs = socket.socketpair()
    listener = socket.create_server(("127.0.0.1", 0), backlog=streams)
    server = multiprocessing.get_context("spawn").Process(target=http_process, args=(theirs, listener, core))
    server.start()
    try:
        engine.sendall(frame(messages.Planned(LIMITS, VOCAB)) + frame(messages.Ready()))
        body, clients = json.dumps(fields), selectors.DefaultSelector()
        for _ in range(streams):
            client = socket.create_connection(listener.getsockname())
            client.sendall(
                f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            clients.register(client, selectors.EVENT_READ)
        jobs, inbox = [], engine.makefile("rb")
        while len(jobs) < streams:
            raw = inbox.read(*FRAME_HEADER.unpack(inbox.read(FRAME_HEADER.size)))
            if isinstance(message := msgspec.msgpack.decode(raw, type=messages.ToEngine), Jobs):
                jobs += [job.request_id for job in message.unpack()]

        def step(token: int) -> None:
            engine.sendall(frame(Updates([Update(job, token, None, 0) for job in jobs], Load())))

        def read(timeout: float) -> int:
            return sum(key.fileobj.recv(2**16).count(b"data: ") for key, _ in clients.select(timeout))

        def drain() -> None:
            while clients.select(0.5):
                read(0)

        for token in tokenizer.encode(opening + PROSE):
            step(token)
        drain()
        script = cycle(tokenizer.encode(PROSE))

        def rate(steps_ahead: int) -> float:
            start, sent, received = time.perf_counter(), 0, 0
            while received < tokens:
                if sent < tokens and sent - received <= steps_ahead * streams:
                    step(next(script))
                    sent += streams
                else:
                    received += read(10) or _stalled()
            seconds = time.perf_counter() - start
            drain()
            return received / seconds

        print(f"{case:28} {streams:4} streams: {rate(1):7,.0f} tokens/s in lock step, {rate(16):7,.0f} flat out")
    finally:
        server.kill()


def _stalled() -> int:
    raise SystemExit("The server stopped sending.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=30_000)
    args = parser.parse_args()
    ours, servers = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {ours})
    tokenizer = Tokenizer(find_model(MODEL), Options())
    for case in CASES:
        for streams in args.streams:
            measure(case, streams, args.tokens, servers, tokenizer)


if __name__ == "__main__":
    main()
