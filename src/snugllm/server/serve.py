"""The server's life: start the engine, answer requests, and stop when told to or when the engine dies."""

import asyncio
import importlib
import signal
import socket

import uvicorn

from snugllm.checkpoint.source import find_model
from snugllm.console import notice, restore_cursor
from snugllm.server.engine_process import EngineProcess, engine_process
from snugllm.server.routes import Routes
from snugllm.spec.errors import SnugError
from snugllm.spec.messages import Planned, Ready, Start
from snugllm.spec.options import Options
from snugllm.text.frontend import Frontend

_GRACE_SECONDS = 10


def serve(model: str, options: Options, host: str, port: int) -> None:
    with _bind(host, port) as listener:
        try:
            asyncio.run(_serve(model, options, listener))
        finally:
            restore_cursor()


async def _serve(model: str, options: Options, listener: socket.socket) -> None:
    source = find_model(model)
    async with engine_process() as engine:
        engine.send(Start(model, options))
        if not options.skip_tokenizer_init:  # Spend the import's seconds while the engine plans.
            importlib.import_module("transformers.models.auto.tokenization_auto")
        planned = await engine.expect(Planned)
        frontend = Frontend(source, options, planned.max_model_len, planned.vocab_size)
        await engine.expect(Ready)

        name = options.served_model_name or model
        server = _Server(Routes(engine, frontend, name), engine)
        relay = asyncio.create_task(engine.relay())
        relay.add_done_callback(lambda _: setattr(server, "should_exit", True))
        for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after it has stopped.
            signal.signal(stop, server.handle_exit)
        listener.listen()
        host, port = listener.getsockname()[:2]
        notice(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        await server.serve([listener])
        if relay.done():
            engine.require_alive()
        relay.cancel()


class _Server(uvicorn.Server):
    def __init__(self, routes: Routes, engine: EngineProcess) -> None:
        limit = _GRACE_SECONDS + 2
        super().__init__(
            uvicorn.Config(routes.app(), log_level="warning", lifespan="off", timeout_graceful_shutdown=limit)
        )
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Open requests get some time to finish, and then an error."""
        timer = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._engine.fail, "The server is stopping.")
        await super().shutdown(sockets)
        timer.cancel()


def _bind(host: str, port: int) -> socket.socket:
    """Before the load, so that a port in use shows at once. It refuses connections until the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SnugError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
    return listener
