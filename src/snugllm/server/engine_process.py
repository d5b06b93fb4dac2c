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

from snugllm.spec.errors import BadInputError, EngineDeadError
from snugllm.spec.messages import FRAME_HEADER, Failed, FromEngine, ToEngine, frame

Expected = TypeVar("Expected", bound=FromEngine)


class EngineProcess:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)

    def send(self, message: ToEngine) -> None:
        if not self._writer.is_closing():  # `expect` reports the engine's death.
            self._writer.write(frame(message))

    async def expect(self, kind: type[Expected]) -> Expected:
        """The engine's next message. Its failure, or its death, is raised."""
        try:
            header = await self._reader.readexactly(FRAME_HEADER.size)
            message = self._decoder.decode(await self._reader.readexactly(*FRAME_HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, OSError):
            raise EngineDeadError(_obituary(await asyncio.to_thread(self._process.wait))) from None
        if isinstance(message, Failed):
            raise (BadInputError if message.bad_input else EngineDeadError)(message.message)
        assert isinstance(message, kind)
        return message


@asynccontextmanager
async def engine_process() -> AsyncIterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, Ctrl-C reaches only the server, which lets requests finish first.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "snugllm.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        yield EngineProcess(process, *await asyncio.open_unix_connection(sock=ours))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        process.wait()


def _obituary(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The engine's process was killed. If nobody did that, the machine ran out of RAM."
    if status < 0:
        return f"The engine's process died of a signal: {signal.strsignal(-status)}."
    return f"The engine's process ended with status {status}."
