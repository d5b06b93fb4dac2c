"""A reply is sent whole, or as server-sent events."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from snugllm.server.errors import Failure
from snugllm.server.exchange import Delta, Exchange
from snugllm.spec.errors import SnugError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Reply(Protocol):
    """A reply writes a request's answers in one API's form."""

    @property
    def is_laborious(self) -> bool:
        """Say whether some events take so long to make that other streams would notice."""

    def whole(self) -> dict[str, Any]: ...

    def opening(self) -> Iterable[bytes]: ...

    def events(self, delta: Delta) -> Iterable[bytes]: ...

    def closing(self, failure: Failure | None) -> Iterable[bytes]: ...


async def respond(exchange: Exchange, reply: Reply, *, stream: bool) -> Response:
    if stream:
        return _EventStream(exchange, reply)
    await exchange.finish()
    # It is made on a thread, since it may be large.
    whole = await asyncio.to_thread(lambda: msgspec.json.encode(reply.whole() | exchange.receipt))
    return Response(whole, media_type="application/json")


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class _EventStream(Response):
    """Starlette's streaming response would compete with the exchange for the news that the client has left."""

    def __init__(self, exchange: Exchange, reply: Reply) -> None:
        super().__init__()
        self._exchange = exchange
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            if body or not more:
                await send({"type": "http.response.body", "body": body, "more_body": more})

        reply = self._reply
        failure = None
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(b"".join(reply.opening()))
        with suppress(ClientDisconnect):
            try:
                async with aclosing(self._exchange.deltas()) as batches:
                    async for deltas in batches:
                        if reply.is_laborious:
                            await write(await asyncio.to_thread(self._events, deltas))
                        else:
                            await write(self._events(deltas))
            except SnugError as error:  # The status line has gone, so the error is an event.
                failure = Failure.of(error)
        await write(b"".join(reply.closing(failure)), more=False)

    def _events(self, deltas: list[Delta]) -> bytes:
        return b"".join([each for delta in deltas for each in self._reply.events(delta)])
