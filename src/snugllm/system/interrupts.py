"""This module holds back Ctrl-C during work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Pass a Ctrl-C that comes during the block to its usual handler only when the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    # Only the main thread is ever interrupted, and a handler that is not Python's cannot be called later.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    interrupted_frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])
