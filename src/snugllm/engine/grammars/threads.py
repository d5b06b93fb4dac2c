"""Grammars take turns on a few threads, each doing one thing at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")

_THREADS = 4
_TURN = 0.005  # seconds for which one grammar keeps a thread, if it has more masks to make


class ThreadPools:
    """Each kind of work has threads of its own, so that none waits behind a slower kind."""

    def __init__(self) -> None:
        self.masks = ThreadPoolExecutor(_THREADS)
        self.slow_masks = ThreadPoolExecutor(_THREADS // 2)
        self.compiling = ThreadPoolExecutor(_THREADS)
        self.large_compiling = ThreadPoolExecutor(1)


class SerialExecutor:
    """This runs one grammar's tasks one at a time, on whichever pool it has been given last.

    Copies of a matcher share a lock, for which `consume_token` would wait while it holds the interpreter's.
    One at a time also means that grammars take equal turns, however many jobs each has.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool = pool
        self._lock = threading.Lock()
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._has_turn = False  # It is on a thread, or in a queue for one.

    def submit(self, work: Callable[[], Outcome]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        with self._lock:
            self._tasks.append((future, work))
            if not self._has_turn:
                self._has_turn = True
                self.pool.submit(self._take_turn)
        return future

    def _take_turn(self) -> None:
        pool = self.pool
        deadline = time.monotonic() + _TURN
        is_over = False  # A turn has at least one task, however long its thread waits for the interpreter.
        while True:
            with self._lock:
                if not self._tasks:
                    self._has_turn = False
                    return
                if self.pool is not pool or is_over:
                    self.pool.submit(self._take_turn)
                    return
                future, work = self._tasks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:  # The engine raises it when it asks for the mask.
                    future.set_exception(error)
            is_over = time.monotonic() > deadline
