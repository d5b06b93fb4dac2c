"""Every route first has the service read a body within the limits, and prepare its jobs off the event loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response

from snugllm.server import limits
from snugllm.server.exchange import Exchange
from snugllm.server.link import EngineLink
from snugllm.server.requests.intake import Asked, Intake, Read, parse_json, validate
from snugllm.server.requests.threads import RequestThreads, run_for
from snugllm.spec.errors import TooLongError
from snugllm.spec.sizes import format_size
from snugllm.text.frontend import Frontend


class Service:
    def __init__(self, engine: EngineLink, frontend: Frontend, model_names: Sequence[str]) -> None:
        self.engine = engine
        self.frontend = frontend
        self.model_names = model_names
        self.model_name = model_names[0]  # as replies and metrics have it
        self.most_counted = frontend.max_model_len + limits.MOST_TOKENISED  # by the routes that only tokenise
        self._largest_body = limits.BODY_BASE + limits.BODY_PER_TOKEN * frontend.max_model_len
        self._threads = RequestThreads()

    async def read(self, request: Request, kind: type[Read]) -> Read:
        raw = await self._receive(request)
        return await run_for(request, self._threads.for_body(len(raw)), partial(self._parse, raw, kind))

    async def answer(self, request: Request, kind: type[Read], reply: Callable[[Read], Any]) -> Response:
        """Answer a request that needs no engine, with the JSON that `reply` gives for its body."""
        raw = await self._receive(request)

        def work() -> bytes:
            try:
                return msgspec.json.encode(reply(self._parse(raw, kind)))
            except TooLongError as error:
                raise TooLongError(
                    f"This route takes up to {self.most_counted:,} tokens, and the request has more. This model's "
                    f"maximum context length is {self.frontend.max_model_len} tokens."
                ) from error

        encoded = await run_for(request, self._threads.for_body(len(raw)), work)
        return Response(encoded, media_type="application/json")

    async def exchange(self, request: Request, kind: type[Asked]) -> tuple[Asked, Exchange]:
        """Read a generating request, and submit its jobs."""
        raw = await self._receive(request)
        arrived = time.monotonic()
        intake = Intake(self.frontend, kind, self.model_names)
        try:
            threads = self._threads.for_body(len(raw))
            await run_for(request, threads, partial(intake.read, raw))
            if intake.needs_grammar:
                threads = self._threads.for_grammar(len(raw))
            generations = await run_for(request, threads, intake.start)
            receipt = {}
            if intake.transfer:  # A prompt's other answers find its pages in the prefix cache.
                receipt = await self.engine.hand_over(generations[:: intake.params.n], intake.transfer)
            return intake.body, Exchange(request, self.engine, generations, arrived, receipt)
        except Exception:
            intake.abandon()
            if intake.transfer:
                self.engine.decline(intake.transfer)
            raise

    def _parse(self, raw: bytes, kind: type[Read]) -> Read:
        return validate(parse_json(raw), kind, self.model_names)

    async def _receive(self, request: Request) -> bytes:
        declared = int(request.headers.get("content-length", 0))
        raw = bytearray()
        try:
            async with asyncio.timeout(None) as patience:
                chunks = request.stream()
                while max(declared, len(raw)) <= self._largest_body:
                    patience.reschedule(asyncio.get_running_loop().time() + limits.STALL_SECONDS)
                    chunk = await anext(chunks, None)
                    if chunk is None:
                        return bytes(raw)
                    raw += chunk
        except TimeoutError:
            raise HTTPException(408, f"Nothing of the request's body came for {limits.STALL_SECONDS} s.") from None
        raise HTTPException(413, f"The request is over {format_size(self._largest_body)}. Send less at once.")
