"""The server's end of the engine's process."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias, TypeVar

import msgspec

from snugllm.spec.errors import BadInputError, EngineDeadError
from snugllm.spec.messages import (
    FRAME_HEADER,
    Abort,
    Failed,
    FromEngine,
    Job,
    ToEngine,
    Update,
    Updates,
    frame,
)

Expected = TypeVar("Expected", bound=FromEngine)
Inbox: TypeAlias = asyncio.Queue[Update | Exception]


class EngineProcess:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.failure: EngineDeadError | None = None
        self._process, self._reader, self._writer = process, reader, writer
        self._decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        self._inboxes: dict[int, Inbox] = {}

    def send(self, message: ToEngine) -> None:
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

    async def relay(self) -> None:
        """Hand each token to its request, until the engine dies."""
        try:
            while True:
                for update in (await self.expect(Updates)).updates:
                    if inbox := self._inboxes.get(update.request_id):
                        inbox.put_nowait(update)
        except Exception as error:
            self.fail(str(error))

    def submit(self, job: Job, inbox: Inbox) -> None:
        self.require_alive()
        self._inboxes[job.request_id] = inbox
        self.send(job)

    def release(self, job: Job) -> None:
        """Stop a job if it is still running."""
        if self._inboxes.pop(job.request_id, None) and not self.failure:
            self.send(Abort(job.request_id))

    def require_alive(self) -> None:
        if self.failure:
            raise EngineDeadError(str(self.failure))

    def fail(self, reason: str) -> None:
        """End all open requests with an error, and refuse new ones."""
        self.failure = EngineDeadError(reason)
        for inbox in self._inboxes.values():
            inbox.put_nowait(EngineDeadError(reason))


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
        process.kill()
        process.wait()


def _obituary(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The engine's process was killed. If nobody did that, the machine ran out of RAM."
    if status < 0:
        return f"The engine's process died of a signal: {signal.strsignal(-status)}."
    return f"The engine's process ended with status {status}."
