"""The server starts the engine's process, exchanges messages with it, and ends it."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from snugllm.spec.commands import PATIENCE, STARTING_PATIENCE
from snugllm.spec.errors import EngineDeadError, obituary
from snugllm.spec.messages import Failed, FromEngine, Ready, Stop, ToEngine, frame
from snugllm.system.frames import READ_SIZE, FrameReader
from snugllm.system.spawning import spawn_worker
from snugllm.system.vitals import Vitals

Expected = TypeVar("Expected", bound=FromEngine)

_GRACE = 3  # seconds


class EngineProcess:
    on_stop: Callable[[], None] | None = None
    """If set, it is called for each `Stop` from the engine, which `receive` then passes over."""

    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._frames = FrameReader(FromEngine, patience=STARTING_PATIENCE)
        self._has_stalled = False

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():  # `receive` reports the engine's death.
            self._writer.write(frame(message))

    async def expect(self, kind: type[Expected]) -> Expected:
        message = await self.receive()
        assert isinstance(message, kind)
        return message

    async def receive(self) -> FromEngine:
        """Return the engine's next message. Its failure, or its death, is raised."""
        message = await self._read()
        while isinstance(message, Stop) and self.on_stop:
            self.on_stop()
            message = await self._read()
        if isinstance(message, Failed):
            raise message.error()
        if isinstance(message, Ready):
            self._frames.patience = PATIENCE
        return message

    async def watch(self, *, among_ranks: bool) -> None:
        """Make `receive` raise if the process stalls. Other ranks may notice too, but only its parent can end it."""
        cause = await self._stall(among_ranks=among_ranks)
        self._has_stalled = True
        self._reader.set_exception(EngineDeadError(f"The engine has stalled: {cause}."))

    async def stop(self) -> None:
        """Let the engine tell the other ranks that nothing is wrong, and give it a moment to end."""
        self.send(Stop())
        await asyncio.wait([asyncio.create_task(asyncio.to_thread(self._process.wait))], timeout=_GRACE)

    def kill(self) -> None:
        """End the process, with whatever it has started."""
        _kill(self._process, patience=_GRACE if self._has_stalled else None)

    async def _read(self) -> FromEngine:
        with suppress(OSError):
            while True:
                message: FromEngine | None = self._frames.take()
                if message is not None:
                    return message
                data = await self._reader.read(READ_SIZE)
                if not data:
                    break
                self._frames.feed(data)
        status = await asyncio.to_thread(self._process.wait)
        raise EngineDeadError(obituary("The engine's process", status))

    async def _stall(self, *, among_ranks: bool) -> str:
        """Wait for a stall, and describe it.

        An engine on its own may be silent for as long as it runs. Among ranks it may not, since they wait for it.
        """
        vitals = Vitals(self._process.pid)
        stillness = 0  # seconds of the silence in which no thread has run
        while True:
            await asyncio.sleep(1)
            self._frames.count_second()
            if among_ranks and self._frames.has_waited_too_long:
                return f"it was silent for {self._frames.patience} s"
            if self._frames.silence == 1 or vitals.has_run():
                stillness = 0
                continue
            stillness += 1
            # Start-up may wait long for a disk. Later that state is no excuse, since a frozen process can show it too.
            patience = self._frames.patience if vitals.waits_for_disk() else PATIENCE
            if stillness >= patience:
                return f"its process has not run for {patience} s, so it has been stopped or frozen"


@asynccontextmanager
async def engine_process(*, among_ranks: bool = False) -> AsyncIterator[EngineProcess]:
    """Start the engine's process, and kill it when the block ends."""
    process, connection = spawn_worker(own_session=True)
    try:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
    except BaseException:  # A signal to stop cancels start-up at any `await`.
        _kill(process)
        raise
    engine = EngineProcess(process, reader, writer)
    watching = asyncio.create_task(engine.watch(among_ranks=among_ranks))
    try:
        yield engine
    finally:
        watching.cancel()
        engine.kill()


def _kill(process: subprocess.Popen[bytes], patience: float | None = None) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # One that is frozen may die only when it is thawed.
        process.wait(patience)
