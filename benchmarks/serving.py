"""Throughput and latencies of a real `snug serve`, under streamed requests of mixed lengths.

    python benchmarks/serving.py Qwen3-30B-A3B

Each client sends its next request when its last has ended. Lengths are spread evenly on a log scale, and no two
prompts share a prefix. Flags that it does not know go to Snug. Weights are random.
"""

import argparse
import asyncio
import json
import time
from typing import Any, NamedTuple

import httpx
import mix
import numpy as np
from served import await_address, dummy_model, shape_parser, started
from shapes import vocab_size


class Timing(NamedTuple):
    first: float  # seconds from the request to its first token
    last: float
    tokens: int


def draw_requests(args: argparse.Namespace) -> list[dict[str, Any]]:
    shared = {"model": args.model, **mix.SAMPLING, "ignore_eos": True}
    shared |= {"stream": True, "stream_options": {"include_usage": True}}
    requests = mix.draw_requests(args.requests, vocab_size(args.model), args.prompts, args.answers)
    return [shared | {"prompt": request.prompt, "max_tokens": request.new_tokens} for request in requests]


async def timed(client: httpx.AsyncClient, request: dict[str, Any]) -> Timing:
    start, arrivals, tokens = time.perf_counter(), [], 0
    async with client.stream("POST", "completions", json=request) as response:
        if response.is_error:
            raise RuntimeError((await response.aread()).decode())
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise RuntimeError(event["error"])
            if event["choices"]:
                arrivals.append(time.perf_counter() - start)
            else:
                tokens = event["usage"]["completion_tokens"]
    if tokens != request["max_tokens"] or len(arrivals) < tokens:
        raise RuntimeError(f"Of {request['max_tokens']} tokens, {tokens} came, in {len(arrivals)} events.")
    return Timing(arrivals[0], arrivals[-1], tokens)


async def send(url: str, requests: list[dict[str, Any]], clients: int) -> tuple[float, list[Timing]]:
    """Seconds for all of them, and each one's timing."""
    waiting, timings, tls = iter(requests), [], httpx.create_ssl_context()

    async def work() -> None:
        async with httpx.AsyncClient(base_url=url, timeout=None, verify=tls) as client:
            timings.extend([await timed(client, request) for request in waiting])

    start = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    return time.perf_counter() - start, timings


def main() -> None:
    parser = shape_parser(__doc__)
    parser.add_argument("--requests", type=int, default=mix.REQUESTS)
    parser.add_argument("--clients", type=int, default=mix.CLIENTS)
    parser.add_argument("--prompts", type=int, nargs=2, default=mix.PROMPTS, metavar=("LEAST", "MOST"))
    parser.add_argument("--answers", type=int, nargs=2, default=mix.ANSWERS, metavar=("LEAST", "MOST"))
    args, flags = parser.parse_known_args()
    if args.answers[0] < 2:
        parser.error("The time between tokens needs answers of 2 or more.")
    requests = draw_requests(args)
    with dummy_model(args) as model, started([*model, *flags]) as server:
        seconds, timings = asyncio.run(send(await_address(server), requests, args.clients))
    read, written = sum(len(each["prompt"]) for each in requests), sum(each.tokens for each in timings)
    print(f"{len(timings)} requests from {args.clients} clients in {seconds:.1f} s")
    print(f"A second: {read / seconds:,.1f} tokens of prompts, and {written / seconds:,.1f} of answers")
    for name, latencies in {
        "First token": [each.first for each in timings],
        "Each later token": [(each.last - each.first) / (each.tokens - 1) for each in timings],
        "Whole request": [each.last for each in timings],
    }.items():
        median, tail = 1000 * np.percentile(latencies, [50, 99])
        print(f"{name:18}median {median:10,.1f} ms, 99th percentile {tail:10,.1f} ms")


if __name__ == "__main__":
    main()
