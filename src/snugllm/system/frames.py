"""Snug's processes send each other messages and heartbeats in frames. This is the receiving end."""

import math
from typing import Any

import msgspec

from snugllm.spec.messages import FRAME_HEADER

READ_SIZE = 2**16
"""This many bytes are taken from a socket at once."""


class FrameReader:
    """A reader makes messages of the bytes that it is fed, and counts how long it has had none.

    It does no I/O, so that a thread and an event loop can both use it.
    """

    def __init__(self, message_type: Any, *, patience: float = math.inf) -> None:
        self.patience = patience  # seconds
        self.silence = 0  # seconds since the last byte
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    @property
    def has_waited_too_long(self) -> bool:
        return self.silence > self.patience

    def count_second(self) -> None:
        """Note that a second has passed. Counting calls, and not time, spares processes suspended together."""
        self.silence += 1

    def feed(self, data: bytes) -> None:
        self.silence = 0
        self._buffer += data

    def take(self) -> Any:
        """Return the next message, or None until all of it has come. A heartbeat is an empty frame, and is skipped."""
        while len(self._buffer) >= FRAME_HEADER.size:
            (length,) = FRAME_HEADER.unpack_from(self._buffer)
            end = FRAME_HEADER.size + length
            if len(self._buffer) < end:
                break
            body = self._buffer[FRAME_HEADER.size : end]
            del self._buffer[:end]
            if body:
                return self._decoder.decode(body)
        return None
