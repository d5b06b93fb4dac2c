"""A reply is sent whole, or as server-sent events."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from snugllm.server import limits
from snugllm.server.errors import Failure
from snugllm.server.exchange import Delta, Exchange
from snugllm.server.request_log import CLIENT_LEFT, record_of
from snugllm.spec.errors import SnugError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_COMMENT = b": keep-alive\n\n"


class Reply(Protocol):
    """A reply writes a request's answers in one API's form."""

    @property
    def is_laborious(self) -> bool:
        """Say whether some events take so long to make that other streams would notice."""

    def whole(self) -> dict[str, Any]: ...

    def opening(self) -> Iterable[bytes]:
        """Give the first events. They wait for the first token, since benchmark tools take them for it."""

    def events(self, delta: Delta) -> Iterable[bytes]: ...

    def closing(self, failure: Failure | None) -> Iterable[bytes]: ...


async def respond(exchange: Exchange, reply: Reply, *, stream: bool, keep_alive: bytes = _COMMENT) -> Response:
    if stream:
        return _EventStream(exchange, reply, keep_alive)
    await exchange.finish()
    # It is made on a thread, since it may be large.
    whole = await asyncio.to_thread(lambda: msgspec.json.encode(reply.whole() | exchange.receipt))
    return Response(whole, media_type="application/json")


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


class _EventStream(Response):
    """Starlette's streaming response would compete with the exchange for the news that the client has left."""

    def __init__(self, exchange: Exchange, reply: Reply, keep_alive: bytes) -> None:
        super().__init__()
        self._exchange = exchange
        self._reply = reply
        self._keep_alive = keep_alive
        self._opening = b""  # until it is written
        self._is_silent = True  # since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = None
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._opening = b"".join(self._reply.opening())
        keeping_alive = asyncio.create_task(self._break_silences(send))
        try:
            await self._relay(send)
        except ClientDisconnect:
            record_of(scope).reason = CLIENT_LEFT
        except SnugError as error:  # The status line has gone, so the error is an event.
            failure = Failure.of(error)
            record_of(scope).reason = failure.message
        finally:
            keeping_alive.cancel()
        await _write(send, self._opening + b"".join(self._reply.closing(failure)), more=False)

    async def _relay(self, send: Send) -> None:
        async with aclosing(self._exchange.deltas()) as batches:
            async for deltas in batches:
                if self._reply.is_laborious:
                    events = await asyncio.to_thread(self._events, deltas)
                else:
                    events = self._events(deltas)
                if self._opening or events:
                    await _write(send, self._opening + events)
                    self._opening = b""
                    self._is_silent = False

    async def _break_silences(self, send: Send) -> None:
        """Clients and proxies leave a stream that is silent, as while a request waits or its prompt is computed."""
        while True:
            await asyncio.sleep(limits.SILENT_SECONDS)
            if self._is_silent:
                await _write(send, self._keep_alive)
            self._is_silent = True

    def _events(self, deltas: list[Delta]) -> bytes:
        return b"".join([each for delta in deltas for each in self._reply.events(delta)])


async def _write(send: Send, body: bytes, *, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})
