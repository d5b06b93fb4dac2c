"""These are mixed, impatient and malformed requests, for a server of `save_talker`'s model on loopback."""

import asyncio
import json
import random
import shlex
from collections import Counter
from contextlib import suppress

from tests.support.tools import TOOLS, for_anthropic, for_responses

# The pool holds few requests at once, so some queue and some are preempted.
FLAGS = shlex.split(
    "--served-model-name m --max-model-len 1024 --kv-cache-tokens 1024 --max-num-seqs 16 --max-num-batched-tokens 256"
)
SECRET = "xyzzy"  # in every prompt, and so in no log

_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_WRONG = [
    None,
    True,
    -1,
    1.5,
    10**30,
    "",
    "\ud800",
    "<think>",
    "[" * 2000,
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": []},
    {"a": {"b": 1}},
]


def random_request(rng):
    # The words are few, or the tokeniser's cache of them, which is bounded but slow to fill, would look like a leak.
    numbers = (str(rng.randrange(100)) for _ in range(rng.randrange(40)))
    text = " ".join([SECRET + " the answer" * rng.randrange(40), *numbers])
    common = {"model": "m", "max_tokens": rng.randint(1, 40), "stream": rng.random() < 0.6}
    chat = common | {"messages": [{"role": "user", "content": text}]}
    call = {"id": "a", "type": "function", "function": {"name": "list_stations", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Oslo"}]
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}}
    return rng.choice(
        [
            ("/v1/completions", common | {"prompt": text, "stop": ["e", "th"], "seed": 1}),
            ("/v1/completions", common | {"prompt": [text, SECRET], "echo": True, "logprobs": 2}),
            ("/v1/completions", common | {"prompt": text, "structured_outputs": {"regex": "[a-z ]{30}"}}),
            ("/v1/chat/completions", chat | {"n": 3, "logprobs": True, "top_logprobs": 3, "top_p": 0.9}),
            ("/v1/chat/completions", chat | {"logit_bias": {"65": 3}, "presence_penalty": 1}),
            ("/v1/chat/completions", chat | formatted | {"stream_options": {"include_usage": True}}),
            ("/v1/chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"}),
            ("/v1/chat/completions", chat | {"tools": TOOLS, "messages": chat["messages"] + history}),
            ("/v1/messages", chat | {"tools": for_anthropic(TOOLS), "thinking": {"type": "adaptive"}}),
            ("/v1/responses", common | {"input": chat["messages"], "tools": for_responses(TOOLS)}),
            ("/v1/messages/count_tokens", chat),
            ("/tokenize", {"prompt": text}),
        ]
    )


def spoilt(value, rng):
    """Return the value with one member, at any depth, replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(_WRONG)
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[place] = spoilt(value[place], rng)
    return copy


async def _send(port, rng):
    """Send one request, and return how it ended."""
    route, fields = random_request(rng)
    leaves = rng.random() < 1 / 3
    is_malformed = rng.random() < 0.15
    if leaves:  # It would run for long, if the server did not notice.
        fields |= {"max_tokens": 400, "ignore_eos": True}
    body = json.dumps(spoilt(fields, rng) if is_malformed else fields).encode()
    if is_malformed and rng.random() < 0.2:
        body = body[: rng.randrange(len(body))]
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    request = head.encode() + body
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if leaves:
            state = rng.choice(["sending", "at once", "waiting", "reading"])
            writer.write(request[: rng.randrange(len(request))] if state == "sending" else request)
            with suppress(TimeoutError, asyncio.IncompleteReadError):
                if state == "waiting":
                    await asyncio.sleep(rng.random() * 0.5)
                elif state == "reading":
                    await asyncio.wait_for(reader.readexactly(rng.randint(600, 3000)), 3)
            return f"left {state}"
        writer.write(request)
        reply = await asyncio.wait_for(reader.read(), 120)
        if b'"error":{' in reply and reply.startswith(b"HTTP/1.1 200"):
            return "error in a stream"
        return f"{'malformed' if is_malformed else 'good'} {reply.split()[1].decode()}"
    finally:
        writer.transport.abort()


def send_traffic(url, requests, clients, seed):
    """Return a count of each way that requests ended."""
    port = int(url.rpartition(":")[2])
    numbers = iter(range(requests))
    endings = Counter()

    async def client():
        for number in numbers:
            ending = await _send(port, random.Random(f"{seed} {number}"))
            endings[ending] += 1

    async def everyone():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    return endings


def faults(endings):
    fine = ("good 200", "malformed 200", "malformed 400", "malformed 404")
    return {ending: count for ending, count in endings.items() if ending not in fine and not ending.startswith("left")}
