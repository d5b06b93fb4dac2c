"""A socket to another of Snug's processes, which notices when that one ends or falls silent."""

import math
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from snugllm.spec.commands import HEARTBEAT
from snugllm.spec.messages import FRAME_HEADER


class Link:
    """It calls `deliver` with each message, and `lose` with whether the other end stalled, on threads of its own."""

    def __init__(
        self, connection: socket.socket, incoming: Any, deliver: Callable[[Any], None], lose: Callable[[bool], None]
    ) -> None:
        self.patience = math.inf  # seconds
        self._connection, self._deliver, self._lose = connection, deliver, lose
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._silence = 0
        self._sending, self._closed = threading.Lock(), threading.Event()

    def open(self) -> None:
        for work in (self._read, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, framed: bytes) -> None:
        with self._sending, suppress(OSError):  # The reader reports the loss.
            self._connection.sendall(framed)

    def offer(self, framed: bytes, seconds: float = 0.5) -> None:
        """Send a short message, unless the other end has stopped reading."""
        if not self._sending.acquire(timeout=seconds):
            return
        try:
            with suppress(OSError, ValueError):  # closed
                poll = select.poll()
                poll.register(self._connection, select.POLLOUT)
                if poll.poll(1000 * seconds):
                    self._connection.sendall(framed)
        finally:
            self._sending.release()

    def close(self, last: bytes) -> None:
        """This also releases a `send` that waits for the other end."""
        self._closed.set()
        self.offer(last)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with self._connection, self._connection.makefile("rb") as stream:
            try:
                with suppress(OSError, msgspec.DecodeError):  # Its end may cut a message short.
                    while len(header := stream.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
                        self._silence = 0
                        if header != HEARTBEAT:
                            self._deliver(self._decoder.decode(stream.read(*FRAME_HEADER.unpack(header))))
            finally:
                self._lose(False)

    def _beat(self) -> None:
        """Counting beats, and not time, spares processes that were suspended together."""
        while not self._closed.wait(1):
            self.offer(HEARTBEAT, seconds=0)
            self._silence += 1
            if self._silence > self.patience:
                self._lose(True)
