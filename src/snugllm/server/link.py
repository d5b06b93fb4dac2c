"""The link is the server's line to an engine that is ready: jobs go out, and each token finds its request."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Protocol

from snugllm.server.engine_process import EngineProcess
from snugllm.server.metrics import Metrics
from snugllm.server.requests.fields import KvTransferParams
from snugllm.spec.errors import BadInputError, EngineDeadError, OverloadedError
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Abort, FromEngine, Job, Jobs, ToEngine, Update, Updates
from snugllm.spec.server_options import ServerOptions
from snugllm.text.generation import Generation

_STEPS_AT_ONCE = 8


class Receiver(Protocol):
    def deliver(self, update: Update, now: float) -> None: ...

    def fail(self, error: Exception) -> None: ...


class EngineLink:
    def __init__(self, process: EngineProcess, model_name: str, limits: Limits, options: ServerOptions) -> None:
        self.limits = limits
        self.capacity = limits.max_num_seqs + options.max_queued_requests
        self.metrics = Metrics(model_name, limits, prefix_caching=options.engine.enable_prefix_caching)
        self.latest_token = float("-inf")  # when it came
        self._process = process
        self._receivers: dict[int, Receiver] = {}
        self._failure: str | None = None
        self._progress = asyncio.Event()

    @property
    def is_alive(self) -> bool:
        return self._failure is None

    async def relay(self) -> None:
        """Deliver the engine's messages until it dies."""
        try:
            while True:
                # A server that has fallen behind catches up by writing several steps' events at once.
                for _ in range(_STEPS_AT_ONCE):
                    self._deliver(await self._process.receive())
                await asyncio.sleep(0)  # Reading a message that has already arrived gives nobody else a turn.
        except Exception as error:
            self.fail(str(error))

    def _deliver(self, message: FromEngine) -> None:
        assert isinstance(message, Updates)
        self.metrics.load = message.load
        if message.updates:
            self.latest_token = time.monotonic()
            self._progress.set()
        for update in message.updates:
            receiver = self._receivers.get(update.request_id)
            if receiver:
                receiver.deliver(update, self.latest_token)

    def send(self, message: ToEngine) -> None:
        if self.is_alive:
            self._process.send(message)

    async def hand_over(self, prompts: Sequence[Generation], params: KvTransferParams) -> dict[str, Any]:
        """Fit the jobs for this node's part, before they are submitted. Return fields for the reply."""
        for role, is_asked in (("prefill", params.do_remote_decode), ("decode", params.do_remote_prefill)):
            if is_asked:
                raise BadInputError(f"kv_transfer_params asks for a node with --role {role}, which this is not.")
        return {}

    def decline(self, params: KvTransferParams) -> None:
        """Let other nodes know that they need not keep the pages of a request that has been refused."""

    def submit(self, jobs: Sequence[Job], receiver: Receiver) -> None:
        """Start the jobs of one request."""
        for job in jobs:
            self._receivers[job.request_id] = receiver
        self.send(Jobs.pack(jobs))

    def release(self, request_id: int) -> None:
        """Stop a job if it is still running."""
        del self._receivers[request_id]
        self.send(Abort(request_id))

    async def probe(self, job: Job) -> None:
        """Wait for a token of this job or of any other, since a busy engine may not get to it soon."""
        self.require_alive()
        self._progress.clear()
        self.send(job)
        try:
            await self._progress.wait()
        finally:
            self.send(Abort(job.request_id))

    def require_alive(self) -> None:
        if self._failure is not None:
            raise EngineDeadError(self._failure)

    def require_room(self, jobs: int) -> None:
        self.require_alive()
        if jobs > self.capacity:
            raise BadInputError(f"The server holds {self.capacity} answers at once, and the request asks for {jobs}.")
        if len(self._receivers) + jobs > self.capacity:
            raise OverloadedError(
                f"The server has {len(self._receivers)} answers running or queued, and its limit is {self.capacity}. "
                "Try again shortly."
            )

    def fail(self, reason: str) -> None:
        """End all open requests with an error, and refuse new ones."""
        if self.is_alive:  # The first cause is the one to report.
            self._failure = reason
        self._progress.set()
        for receiver in set(self._receivers.values()):
            receiver.fail(EngineDeadError(reason))
