"""The gate lets in those who have the key, while there is room."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugllm.server import limits
from snugllm.server.errors import Failure
from snugllm.spec.errors import OverloadedError
from snugllm.spec.sizes import format_size

HEALTH_ROUTES = ("/health", "/health_generate")


class Gate:
    """It answers before the body is read. A request counts from its first byte to its reply's last."""

    def __init__(self, app: ASGIApp, api_key: str | None, capacity: int) -> None:
        self._app = app
        self._capacity = capacity
        self._key = api_key.strip().encode() if api_key else None
        self._open = 0
        self._body_bytes = 0  # of the open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_counted = scope["method"] == "POST"
        app = self._app
        if scope["path"] not in HEALTH_ROUTES and not self._has_key(scope):
            message = "This server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            app = Failure(401, message).response(scope["path"])
        elif is_counted and self._open >= self._capacity:
            message = f"The server has {self._capacity} requests open, which is its limit. Try again shortly."
            app = Failure(429, message).response(scope["path"])
        self._open += is_counted
        try:
            await self._call_within_room(app, scope, receive, send)
        finally:
            self._open -= is_counted

    async def _call_within_room(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Count a body as it comes, and until its reply ends, since a request keeps its fields that long."""
        size = 0

        async def receive_counted() -> Message:
            nonlocal size
            message = await receive()
            chunk = message.get("body")
            if chunk:
                size += len(chunk)
                self._body_bytes += len(chunk)
                if size > limits.SMALL_BODY and self._body_bytes > limits.ALL_BODIES:
                    room = format_size(limits.ALL_BODIES)
                    raise OverloadedError(f"The open requests fill the server's limit of {room}. Try again shortly.")
            return message

        try:
            await app(scope, receive_counted, send)
        finally:
            self._body_bytes -= size

    def _has_key(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", "")]
        if scheme.lower() == "bearer":
            offered.append(bearer.strip())
        return any(secrets.compare_digest(each.encode("latin-1"), self._key) for each in offered)
