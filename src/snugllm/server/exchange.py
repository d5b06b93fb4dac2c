"""Running one HTTP request's jobs, for as long as its client is there."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from fastapi import Request

from snugllm.server.engine_process import EngineProcess, Inbox
from snugllm.server.replies import Delta
from snugllm.text.generation import Generation


class _HungUpError(Exception):
    pass


async def exchange(request: Request, engine: EngineProcess, generations: Sequence[Generation]) -> AsyncIterator[Delta]:
    """One delta a token. It ends early if the client hangs up."""
    inbox: Inbox = asyncio.Queue()
    unfinished = {generation.job.request_id: choice for choice, generation in enumerate(generations)}

    def release_all() -> None:
        for generation in generations:
            engine.release(generation.job)

    async def watch() -> None:
        # A write would notice too, but a request that is queued or not streamed makes none.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        release_all()
        inbox.put_nowait(_HungUpError())

    watcher = asyncio.create_task(watch())
    try:
        for generation in generations:
            engine.submit(generation.job, inbox)
        while unfinished:
            update = await inbox.get()
            if isinstance(update, _HungUpError):
                return
            if isinstance(update, Exception):
                raise update
            if (choice := unfinished.get(update.request_id)) is None:
                continue  # The engine ran on past a stop string.
            generation = generations[choice]
            text = generation.advance(update)
            if generation.finish_reason:
                del unfinished[update.request_id]
                engine.release(generation.job)
            yield Delta(choice, text, [update.token], generation.finish_reason)
    finally:
        watcher.cancel()
        release_all()
