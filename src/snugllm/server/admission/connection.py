"""A connection is uvicorn's fast HTTP protocol, with the bounds that it lacks on what a client may send.

A route bounds the body that it reads. This bounds all else: the head, the framing and trailers of a chunked body, a
body that no route is reading, and requests that are pipelined.
"""

import asyncio
import logging
from collections import deque
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from snugllm.server import limits
from snugllm.server.admission.crowd import Crowd
from snugllm.server.errors import Failure
from snugllm.spec.sizes import KIB, format_size

logger = logging.getLogger(__name__)

_FRAMING_PER_BYTE = 16  # what a byte of the body may bring with it, which is enough for a chunk of its own
_SLICE = 4 * KIB  # The parser cannot be paused, so the limits are checked between slices.
_TURN = 64 * KIB  # what is parsed before other connections get a turn, and what may wait to be parsed


class _Awaited(Enum):
    """These are the things that a client may have to send next."""

    NEXT_REQUEST = auto()
    HEAD = auto()
    BODY = auto()


class _Unparsed(FlowControl):
    """It holds what is yet to be parsed, and reads no more while that is much, whoever asks."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__(transport)
        self._data = bytearray()

    @property
    def is_empty(self) -> bool:
        return not self._data

    def put(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > _TURN:
            self.pause_reading()

    def put_back(self, data: bytes) -> None:
        self._data[:0] = data

    def take(self, size: int) -> bytes:
        data = bytes(self._data[:size])
        del self._data[:size]
        return data

    def resume_reading(self) -> None:
        if len(self._data) <= _TURN:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    flow: _Unparsed

    def __init__(self, crowd: Crowd, **settings: Any) -> None:
        super().__init__(**settings)
        self.url = b""
        self._crowd = crowd
        self._unanswered: deque[RequestResponseCycle] = deque()  # The first is running, and the others are pipelined.
        self._awaited = _Awaited.HEAD
        self._awaited_since = self.loop.time()
        self._deadline: asyncio.TimerHandle | None = None
        self._overhead = 0  # bytes that are no body: of the head so far, or of framing and trailers
        self._unread = 0  # bytes of the body that came after its reply

    # What the transport and the application report.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Unparsed(transport)
        self._set_deadline()
        self._crowd.add(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._crowd.remove(self.transport)
        self._clear_deadline()
        for cycle in self._unanswered:  # uvicorn tells only the last, so the running one's jobs would go on.
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        self.flow.put(data)
        self._parse()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._crowd.mark_idle(self.transport)
            if self._awaited is not _Awaited.BODY:
                self._awaited_since = self.loop.time()
        self._parse()

    # What the parser reports.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._begin_head()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._awaited is _Awaited.BODY:  # It is a trailer, which must not pass for a header.
            return
        if len(self.headers) < limits.MOST_HEADERS:
            super().on_header(name, value)
        else:
            self._refuse(431, f"The request has more than {limits.MOST_HEADERS:,} headers. Send fewer.")

    def on_headers_complete(self) -> None:
        if self.transport.is_closing() or self._offers_upgrade():
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._crowd.mark_busy(self.transport)
        self._await(_Awaited.BODY)

    def on_body(self, body: bytes) -> None:
        if self.transport.is_closing():
            return
        super().on_body(body)
        self._overhead = max(0, self._overhead - len(body) * (1 + _FRAMING_PER_BYTE))
        if self._unanswered:
            self._awaited_since = self.loop.time()
        else:
            self._unread += len(body)

    def on_message_complete(self) -> None:
        if self.transport.is_closing() or self._offers_upgrade():
            return
        super().on_message_complete()
        self._await(_Awaited.NEXT_REQUEST)

    # The limits.

    def _parse(self) -> None:
        """Parse a turn's worth of what has come, but no further than a slice past a request that has to wait."""
        for _ in range(_TURN // _SLICE):
            if self.flow.is_empty or self.pipeline or self.transport.is_closing():
                break
            self._parse_slice()
        else:
            self.loop.call_soon(self._parse)
        if self.transport.is_closing():
            return
        if not self._unanswered or len(self.cycle.body) <= _TURN:
            self.flow.resume_reading()  # Only a read shows that the client has left.
        self._set_deadline()

    def _parse_slice(self) -> None:
        data = self.flow.take(min(_SLICE, limits.LONGEST_HEAD - self._overhead))
        self._begin_head()  # Blank lines before a request count as its head.
        self._overhead += len(data)
        self._feed_parser(data)
        if self._overhead >= limits.LONGEST_HEAD:
            what = "chunk extensions and trailers" if self._awaited is _Awaited.BODY else "line and headers"
            self._refuse(431, f"The request's {what} are over {format_size(limits.LONGEST_HEAD)}. Send less in them.")
        elif self._unread > limits.LONGEST_UNREAD_BODY:
            self.transport.close()

    def _feed_parser(self, data: bytes) -> None:
        """Do what uvicorn does with data, but serve a request that offers another protocol as if it offered none."""
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            message = "Invalid HTTP request received."
            self.logger.warning(message)
            self.send_400_response(message)
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade():
                (end_of_head,) = upgrade.args
                self._parse_again(rest=data[end_of_head:])

    def _offers_upgrade(self) -> bool:
        """Say whether the head has an offer such as `Upgrade: h2c`, which Java's client makes by default."""
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _parse_again(self, rest: bytes) -> None:
        """The parser takes all after an offer for the other protocol, so a new one gets the request without that."""
        version = b"HTTP/" + self.parser.get_http_version().encode()
        lines = [b" ".join([self.parser.get_method(), self.url, version])]
        lines += [name + b":" + value for name, value in self.headers if name != b"upgrade"]
        self.flow.put_back(b"\r\n".join([*lines, b"", rest]))
        self._overhead = 0
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own

    def _begin_head(self) -> None:
        if self._awaited is _Awaited.NEXT_REQUEST:
            self._await(_Awaited.HEAD)

    def _await(self, awaited: _Awaited) -> None:
        self._awaited = awaited
        self._awaited_since = self.loop.time()
        self._overhead = 0
        self._unread = 0

    def _set_deadline(self) -> None:
        """Set a deadline, unless the client is owed a reply. No byte puts it off, unless that ends what is awaited."""
        self._clear_deadline()
        if not self._unanswered:
            seconds = self.timeout_keep_alive if self._awaited is _Awaited.NEXT_REQUEST else limits.STALL_SECONDS
            self._deadline = self.loop.call_at(self._awaited_since + seconds, self._time_out)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._awaited is _Awaited.HEAD and self._overhead:
            self._refuse(408, f"The request's headers did not end in {limits.STALL_SECONDS} s. Send them at once.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Close the connection. Say why, unless the client would take that for part of another reply."""
        if not self.transport.is_closing():
            logger.info("A connection was closed with %d: %s", status, message)
        if self._awaited is _Awaited.BODY:
            may_reply = len(self._unanswered) == 1 and not self.cycle.response_started
        else:
            may_reply = not self._unanswered
        if may_reply and not self.transport.is_closing():
            response = Failure(status, message).response(self.url.decode("latin-1"))
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
            lines += [name + b": " + value for name, value in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()
