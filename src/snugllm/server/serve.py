"""A server starts the engine, answers requests, and stops when it is told to or when the engine dies."""

import asyncio
import gc
import importlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import uvicorn
import uvloop

from snugllm.checkpoint.source import find_model
from snugllm.server.admission.browsers import Binding
from snugllm.server.admission.connection import Connection
from snugllm.server.admission.crowd import Crowd, allow_all_files
from snugllm.server.app import make_app
from snugllm.server.engine_process import EngineProcess, engine_process
from snugllm.server.handover.decode import DecodeLink
from snugllm.server.handover.prefill import PrefillLink
from snugllm.server.limits import STALL_SECONDS
from snugllm.server.link import EngineLink
from snugllm.server.metrics import Metrics
from snugllm.server.service import Service
from snugllm.spec.addresses import Authority
from snugllm.spec.errors import SnugError
from snugllm.spec.messages import Planned, Prepare, Ready, Start, Stop
from snugllm.spec.options import Options
from snugllm.spec.server_options import KEY_VARIABLE, ServerOptions
from snugllm.system.console import restore_cursor
from snugllm.system.site import LOOPBACK, find_site
from snugllm.system.spawning import STOP_SIGNALS
from snugllm.text.frontend import Frontend

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first


def serve(model: str, options: ServerOptions, host: str, port: int) -> None:
    options = replace(options, api_key=options.api_key or os.environ.get(KEY_VARIABLE))
    rank = find_site(options.engine, serving=True).rank
    try:
        with suppress(asyncio.CancelledError):  # It was told to stop during start-up.
            if rank:
                uvloop.run(_supervise(model, options.engine, rank))
            else:
                with _bind(host, port) as listener:
                    uvloop.run(_serve(model, options, listener, host))
    finally:
        restore_cursor()


async def _serve(model: str, options: ServerOptions, listener: socket.socket, host: str) -> None:
    _cancel_on_sigterm()
    # A bad name shows before a process starts, and all processes read the same commit.
    revision = find_model(model, options.engine.revision).revision
    options = replace(options, engine=replace(options.engine, revision=revision))
    async with engine_process(among_ranks=options.engine.tensor_parallel_size > 1) as process:
        process.on_stop = partial(signal.raise_signal, signal.SIGTERM)  # Another rank's process has got that signal.
        service = await start_service(process, model, options)
        server = Server(service, model, options, host)
        for stop in STOP_SIGNALS:  # uvicorn raises the signal again after it has stopped.
            signal.signal(stop, server.handle_exit)
        gc.freeze()  # Searching the libraries' objects for cycles would pause every stream.
        allow_all_files()
        address, port = listener.getsockname()[:2]
        with _listening_on(address, port):  # Another server may have bound it too, and loaded sooner.
            listener.listen()
        url = f"http://{Authority(address, port)}/v1"
        logger.info(f"Serving {service.model_name} at {url} (for coding agents, see docs/agents.md)")
        await server.answer(listener)
        if find_site(options.engine).port:
            await process.stop()


async def _supervise(model: str, options: Options, rank: int) -> None:
    """Under torchrun, rank 0's process has the server, and each of the others has only its worker."""
    _cancel_on_sigterm()
    async with engine_process(among_ranks=True) as process:
        process.send(Start(model, options))
        await process.expect(Ready)
        for stop in STOP_SIGNALS:  # Open requests need this rank, so it asks the server to stop, and stays until then.
            _on_signal(stop, partial(process.send, Stop()))
        logger.info(f"Rank {rank} is ready.")
        await process.expect(Stop)


def _cancel_on_sigterm() -> None:
    """Let SIGTERM cancel start-up, in which there is nothing to drain. asyncio does the same for Ctrl-C."""
    task = asyncio.current_task()
    assert task
    _on_signal(signal.SIGTERM, task.cancel)


def _on_signal(number: signal.Signals, act: Callable[[], object]) -> None:
    """Set a handler that, unlike the loop's own, outlasts it, since both systemd and torchrun may send the signal."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(act)

    signal.signal(number, handle)


async def start_service(process: EngineProcess, model: str, options: ServerOptions) -> Service:
    """Have the engine plan, load the tokeniser meanwhile, and wait until the engine has loaded its weights."""
    process.send(Start(model, options.engine))
    if not options.engine.skip_tokenizer_init:  # Spend the import's seconds while the engine plans.
        importlib.import_module("transformers.models.auto.tokenization_auto")
    planned = await process.expect(Planned)
    source = find_model(model, options.engine.revision)
    frontend = Frontend(
        source, options.engine, max_model_len=planned.limits.max_model_len, vocab_size=planned.vocab_size
    )
    process.send(Prepare(frontend.vocabulary() if frontend.grammar_tokenizer else None))
    node = (await process.expect(Ready)).node
    names = options.served_names(model)
    if node is None:
        return Service(EngineLink(process, names[0], planned.limits, options), frontend, names)
    link = PrefillLink if options.engine.role == "prefill" else DecodeLink
    return Service(link(process, names[0], planned.limits, options, node), frontend, names)


class Server(uvicorn.Server):
    _address: str  # of the listener, which is known by the time that uvicorn makes the app

    def __init__(self, service: Service, model: str, options: ServerOptions, host: str = LOOPBACK) -> None:
        """`host` is the name under which the listener was bound."""
        self._engine = service.engine
        self._grace = options.shutdown_timeout
        config = uvicorn.Config(
            lambda: make_app(service, model, options, Binding(name=host, address=self._address)),
            factory=True,
            log_level="warning",
            lifespan="off",
            http=partial(Connection, Crowd(service.engine.capacity)),  # type: ignore[arg-type]
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    async def answer(self, listener: socket.socket) -> None:
        """Answer requests until told to stop. The engine's death is raised."""
        self._address = listener.getsockname()[0]
        relay = asyncio.create_task(self._engine.relay())
        relay.add_done_callback(self._exit_soon)
        status = asyncio.create_task(_report(self._engine.metrics))
        await self.serve([listener])
        status.cancel()
        if not relay.cancel():
            self._engine.require_alive()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Open requests get some time to finish, then an error, and a moment to read it."""
        loop = asyncio.get_running_loop()
        grace = self._grace if self._engine.is_alive else 0
        timers = [
            loop.call_later(grace, self._engine.fail, "The server is stopping."),
            loop.call_later(grace + 2, self._hang_up),
        ]
        await super().shutdown(sockets)
        for timer in timers:
            timer.cancel()

    def _exit_soon(self, _: object) -> None:
        self.should_exit = True

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _report(metrics: Metrics) -> None:
    while True:
        await asyncio.sleep(_STATUS_SECONDS)
        line = metrics.status()
        if line:
            logger.info(line)


def _bind(host: str, port: int) -> socket.socket:
    """Take the port before the load, so that one in use shows at once. It refuses connections until it listens."""
    with _listening_on(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this: the kernel drops one whose client has long taken nothing of what waits for it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
        listener.bind(address)
    return listener


@contextmanager
def _listening_on(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnugError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
