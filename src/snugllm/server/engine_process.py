"""Starting the engine's process, exchanging messages with it, and ending it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from snugllm.spec.commands import HEARTBEAT, PATIENCE, STARTING_PATIENCE
from snugllm.spec.errors import BadInputError, EngineDeadError, obituary
from snugllm.spec.messages import FRAME_HEADER, Failed, FromEngine, Ready, Stop, ToEngine, frame

Expected = TypeVar("Expected", bound=FromEngine)

_GRACE = 3  # seconds


class EngineProcess:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        self._patience, self._silence = STARTING_PATIENCE, 0

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():  # `receive` reports the engine's death.
            self._writer.write(frame(message))

    async def expect(self, kind: type[Expected]) -> Expected:
        message = await self.receive()
        assert isinstance(message, kind)
        return message

    async def receive(self) -> FromEngine:
        """The engine's next message. Its failure, or its death, is raised."""
        try:
            header = HEARTBEAT
            while header == HEARTBEAT:
                header, self._silence = await self._reader.readexactly(FRAME_HEADER.size), 0
            message = self._decoder.decode(await self._reader.readexactly(*FRAME_HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, OSError):
            status = await asyncio.to_thread(self._process.wait)
            raise EngineDeadError(obituary("The engine's process", status)) from None
        if isinstance(message, Failed):
            raise (BadInputError if message.bad_input else EngineDeadError)(message.message)
        if isinstance(message, Ready):
            self._patience = PATIENCE
        return message

    async def watch(self) -> None:
        """Make `receive` raise if the process stalls. Other ranks would notice, but only its parent can end it."""
        while self._silence <= self._patience:
            await asyncio.sleep(1)
            self._silence += 1
        self._reader.set_exception(EngineDeadError(f"The engine has stalled: it was silent for {self._patience} s."))

    async def stop(self) -> None:
        """Let it tell the other ranks that nothing is wrong."""
        self.send(Stop())
        await asyncio.wait([asyncio.create_task(asyncio.to_thread(self._process.wait))], timeout=_GRACE)


@asynccontextmanager
async def engine_process(*, watched: bool = False) -> AsyncIterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, Ctrl-C reaches only the server, which lets requests finish first.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "snugllm.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    watching = None
    try:
        engine = EngineProcess(process, *await asyncio.open_unix_connection(sock=ours))
        watching = asyncio.create_task(engine.watch()) if watched else None
        yield engine
    finally:
        if watching:
            watching.cancel()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        process.wait()
