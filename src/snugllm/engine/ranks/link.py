"""A link is a socket to another of Snug's processes, and notices when that one ends or falls silent."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from snugllm.spec.commands import HEARTBEAT
from snugllm.system.frames import READ_SIZE, FrameReader


class Link:
    """A link calls `deliver` with each message, and `lose` with whether the other end stalled, on its own threads."""

    def __init__(
        self, connection: socket.socket, incoming: Any, deliver: Callable[[Any], None], lose: Callable[[bool], None]
    ) -> None:
        self._connection = connection
        self._deliver = deliver
        self._lose = lose
        self._frames = FrameReader(incoming)
        self._sending = threading.Lock()
        self._closed = threading.Event()

    @property
    def patience(self) -> float:
        """The other end has stalled after this many seconds of silence. At first there is no limit."""
        return self._frames.patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        self._frames.patience = seconds

    def open(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, framed: bytes) -> None:
        with self._sending, suppress(OSError):  # The reader reports the loss.
            self._connection.sendall(framed)

    def offer(self, framed: bytes, seconds: float = 0.5) -> None:
        """Send a short message, unless the other end has stopped reading."""
        if not self._sending.acquire(timeout=seconds):
            return
        try:
            with suppress(OSError, ValueError):  # The socket has been closed.
                poll = select.poll()
                poll.register(self._connection, select.POLLOUT)
                if poll.poll(1000 * seconds):
                    self._connection.sendall(framed)
        finally:
            self._sending.release()

    def close(self, last: bytes) -> None:
        """Offer a `last` message, and shut the socket. That releases a `send` that waits for the other end."""
        self._closed.set()
        self.offer(last)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with self._connection:
            try:
                with suppress(OSError, msgspec.DecodeError):
                    while data := self._connection.recv(READ_SIZE):
                        self._frames.feed(data)
                        for message in iter(self._frames.take, None):
                            self._deliver(message)
            finally:
                self._lose(False)

    def _beat(self) -> None:
        while not self._closed.wait(1):
            self.offer(HEARTBEAT, seconds=0)
            self._frames.count_second()
            if self._frames.has_waited_too_long:
                self._lose(True)
