"""An exchange runs one HTTP request's jobs, for as long as its client is there."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import Request
from starlette.requests import ClientDisconnect

from snugllm.server import limits
from snugllm.server.link import EngineLink
from snugllm.server.metrics import Timing
from snugllm.server.request_log import record_of
from snugllm.server.requests.threads import until_client_leaves
from snugllm.spec.errors import BadInputError, OverloadedError
from snugllm.spec.messages import Update
from snugllm.text.generation import Generation
from snugllm.text.pieces import Piece

_BATCH = 1024  # tokens that one request may work through before the others get a turn


class Delta(NamedTuple):
    """A delta is what one token adds to an answer."""

    choice: int
    place: int  # of the token in its answer
    pieces: list[Piece]
    is_last: bool


class Exchange:
    """An exchange submits its jobs as it is made. They stop when the client leaves, if not before."""

    def __init__(
        self,
        request: Request,
        engine: EngineLink,
        generations: Sequence[Generation],
        arrived: float,
        receipt: dict[str, Any],
    ) -> None:
        """The `receipt` is for a whole reply to carry."""
        engine.require_room(len(generations))
        self.generations = generations
        self.receipt = receipt
        self._request = request
        self._record = record_of(request.scope)
        self._record.generations = generations
        self._engine = engine
        self._choices = {generation.job.request_id: choice for choice, generation in enumerate(generations)}
        self._timings: dict[int, Timing] = {}  # of the jobs that have not ended
        self._backlog: list[Update] = []
        self._scores = 0  # log-probabilities so far, all of which are kept
        self._failure: Exception | None = None
        self._news = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())
        jobs = [generation.job for generation in generations]
        for job in jobs:
            self._timings[job.request_id] = Timing(engine.metrics, arrived, len(job.prompt))
        engine.submit(jobs, self)

    def deliver(self, update: Update, now: float) -> None:
        self._timings[update.request_id].token(update, now)
        self._record.first_token = self._record.first_token or now
        self._backlog.append(update)
        self._news.set()
        if len(self._backlog) > limits.LONGEST_BACKLOG:
            self._backlog.clear()
            self.fail(OverloadedError(f"The client fell {limits.LONGEST_BACKLOG:,} tokens behind. Read faster."))
        elif update.score:
            self._count_scores(1 + len(update.score.likeliest))

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._news.set()
        self._release_all()

    async def finish(self) -> None:
        """Wait until all the answers have ended."""
        async with aclosing(self.deltas()) as batches:
            async for _ in batches:
                pass

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yield as many deltas at a time as have arrived. Closing the generator stops the jobs."""
        try:
            while self._timings or self._failure:
                if self._backlog:
                    yield self._take_batch()
                    if self._backlog:
                        await asyncio.sleep(0)
                elif self._failure:
                    raise self._failure
                else:
                    self._news.clear()
                    await self._news.wait()
        finally:
            self._watcher.cancel()
            self._release_all()
            # Their tracebacks would hold the whole request in a cycle.
            self._failure = None
            del self._watcher

    def _take_batch(self) -> list[Delta]:
        updates = self._backlog[:_BATCH]
        del self._backlog[:_BATCH]
        deltas = [self._advance(update) for update in updates]
        return [delta for delta in deltas if delta]

    def _advance(self, update: Update) -> Delta | None:
        choice = self._choices[update.request_id]
        generation = self.generations[choice]
        if generation.finish_reason:
            return None  # The engine ran on past a stop string.
        pieces = generation.advance(update)
        if generation.finish_reason:
            self._release(update.request_id, generation.finish_reason)
        if generation.error:
            self.fail(generation.error)
            return None
        return Delta(
            choice=choice,
            place=len(generation.token_ids) - 1,
            pieces=pieces,
            is_last=generation.finish_reason is not None,
        )

    def _count_scores(self, count: int) -> None:
        self._scores += count
        if self._scores > limits.MOST_ANSWER_SCORES:
            message = (
                f"A request's answers may have {limits.MOST_ANSWER_SCORES:,} log-probabilities. "
                "Lower n or max_tokens, or list fewer of the likeliest tokens."
            )
            self.fail(BadInputError(message))

    async def _watch(self) -> None:
        # A write would notice too, but a request that is queued or not streamed makes none.
        await until_client_leaves(self._request)
        self.fail(ClientDisconnect())

    def _release(self, request_id: int, reason: str) -> None:
        timing = self._timings.pop(request_id, None)
        if timing:
            timing.end(reason)
            self._engine.release(request_id)

    def _release_all(self) -> None:
        for request_id in list(self._timings):
            self._release(request_id, "abort")
