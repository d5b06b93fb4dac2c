"""Starting the engine's process, exchanging messages with it, and ending it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from snugllm.server.vitals import Vitals
from snugllm.spec.commands import HEARTBEAT, PATIENCE, STARTING_PATIENCE
from snugllm.spec.errors import BadInputError, EngineDeadError, obituary
from snugllm.spec.messages import FRAME_HEADER, Failed, FromEngine, Ready, Stop, ToEngine, frame

Expected = TypeVar("Expected", bound=FromEngine)

_WORKER = """
from snugllm.engine.worker import main
from snugllm.system.console import show_notices
show_notices()
main()
"""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_GRACE = 3  # seconds


class EngineProcess:
    on_stop: Callable[[], None] | None = None
    """If set, it is called for each `Stop` from the engine, which `receive` then passes over."""

    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        self._patience = STARTING_PATIENCE
        self._silence = 0  # seconds since the last heartbeat or message
        self._has_stalled = False

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():  # `receive` reports the engine's death.
            self._writer.write(frame(message))

    async def expect(self, kind: type[Expected]) -> Expected:
        message = await self.receive()
        assert isinstance(message, kind)
        return message

    async def receive(self) -> FromEngine:
        """The engine's next message. Its failure, or its death, is raised."""
        message = await self._read()
        while isinstance(message, Stop) and self.on_stop:
            self.on_stop()
            message = await self._read()
        if isinstance(message, Failed):
            raise (BadInputError if message.bad_input else EngineDeadError)(message.message)
        if isinstance(message, Ready):
            self._patience = PATIENCE
        return message

    async def watch(self, *, among_ranks: bool) -> None:
        """Make `receive` raise if the process stalls. Other ranks may notice too, but only its parent can end it."""
        cause = await self._stall(among_ranks=among_ranks)
        self._has_stalled = True
        self._reader.set_exception(EngineDeadError(f"The engine has stalled: {cause}."))

    async def stop(self) -> None:
        """Let it tell the other ranks that nothing is wrong."""
        self.send(Stop())
        await asyncio.wait([asyncio.create_task(asyncio.to_thread(self._process.wait))], timeout=_GRACE)

    def kill(self) -> None:
        """End the process, with whatever it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that is frozen may die only when it is thawed.
            self._process.wait(_GRACE if self._has_stalled else None)

    async def _read(self) -> FromEngine:
        try:
            header = HEARTBEAT
            while header == HEARTBEAT:
                header = await self._reader.readexactly(FRAME_HEADER.size)
                self._silence = 0
            return self._decoder.decode(await self._reader.readexactly(*FRAME_HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, OSError):
            status = await asyncio.to_thread(self._process.wait)
            raise EngineDeadError(obituary("The engine's process", status)) from None

    async def _stall(self, *, among_ranks: bool) -> str:
        """Wait for a stall, and describe it. Counting turns, and not time, spares processes suspended together.

        An engine on its own may be silent for as long as it runs. Among ranks it may not, since they wait for it.
        """
        vitals = Vitals(self._process.pid)
        stillness = 0  # seconds of the silence in which no thread has run
        while True:
            await asyncio.sleep(1)
            self._silence += 1
            if among_ranks and self._silence > self._patience:
                return f"it was silent for {self._patience} s"
            if self._silence == 1 or vitals.has_run():
                stillness = 0
                continue
            stillness += 1
            # Start-up may wait long for a disk. Later that state is no excuse, since a frozen process can show it too.
            patience = self._patience if vitals.waits_for_disk() else PATIENCE
            if stillness >= patience:
                return f"its process has not run for {patience} s, so it has been stopped or frozen"


@asynccontextmanager
async def engine_process(*, among_ranks: bool = False) -> AsyncIterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    with theirs:
        engine = EngineProcess(_start_worker(theirs), reader, writer)
    watching = asyncio.create_task(engine.watch(among_ranks=among_ranks))
    try:
        yield engine
    finally:
        watching.cancel()
        engine.kill()


def _start_worker(connection: socket.socket) -> subprocess.Popen[bytes]:
    """The worker inherits the signals to stop as blocked, so that none ends it even while Python starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER, str(connection.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            start_new_session=True,  # Whatever it starts is then in its process group.
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
