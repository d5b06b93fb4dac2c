"""Threads prepare requests, so that streams go on meanwhile and a costly request holds up only its like."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from snugllm.server.limits import SMALL_BODY
from snugllm.spec.sizes import MIB

Result = TypeVar("Result")


class RequestThreads:
    """Work takes many times a body's size in RAM, so the larger the bodies, the fewer are worked on at once."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, "small-requests")
        self._medium = ThreadPoolExecutor(2, "medium-requests")
        self._large = ThreadPoolExecutor(1, "large-requests")
        self._small_grammars = ThreadPoolExecutor(2, "small-grammars")
        self._large_grammars = ThreadPoolExecutor(1, "large-grammars")

    def for_body(self, size: int) -> Executor:
        if size < SMALL_BODY:
            return self._small
        if size < MIB:
            return self._medium
        return self._large

    def for_grammar(self, body_size: int) -> Executor:
        """A few bytes can make a grammar that is slow to compile, so none shares a thread with plain requests."""
        return self._small_grammars if body_size < SMALL_BODY else self._large_grammars


async def run_for(request: Request, threads: Executor, work: Callable[[], Result]) -> Result:
    """Run `work` on one of `threads`. If the client leaves, this raises at once, and work that waits never starts."""
    result = asyncio.get_running_loop().run_in_executor(threads, work)
    leaving = asyncio.create_task(until_client_leaves(request))
    both: list[asyncio.Future[Any]] = [result, leaving]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        leaving.cancel()
        del result, both  # An error's traceback would hold the whole request in a cycle.


async def until_client_leaves(request: Request) -> None:
    """Wait for the client to disconnect. The request's body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
