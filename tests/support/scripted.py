"""The real HTTP server runs in front of an engine that says what it is told to."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue

import msgspec
import uvloop

from snugllm.server.engine_process import EngineProcess
from snugllm.server.serve import Server, start_service
from snugllm.spec import messages
from snugllm.spec.limits import Limits
from snugllm.spec.messages import FRAME_HEADER, Abort, Job, Jobs, Load, Update, frame
from snugllm.spec.server_options import ServerOptions

LIMITS = Limits(max_model_len=2_000_000, max_num_seqs=4, max_num_batched_tokens=64, kv_cache_tokens=2_000_000)


class ScriptedEngine:
    """`script` gives the tokens of a job's answer. One that runs out before the answer ends leaves the job open."""

    def __init__(self, connection, vocab_size, limits=LIMITS):
        self.script = lambda job: ()
        self.start = None
        self.jobs = []
        self.open = {}
        self._connection = connection
        self._planned = messages.Planned(limits, vocab_size)
        self._inbox = SimpleQueue()

    def run(self):
        threading.Thread(target=self._receive, daemon=True).start()
        with suppress(OSError):
            self._connection.sendall(frame(self._planned) + frame(messages.Ready()))
            is_busy = False
            while True:
                while not is_busy or not self._inbox.empty():
                    message = self._inbox.get()
                    if message is None:
                        return
                    self._take(message)
                    is_busy = True
                updates = [update for answer in self.open.values() for update in islice(answer, 1)]
                self._connection.sendall(frame(messages.Updates(updates, Load(running=len(self.open)))))
                is_busy = bool(updates)

    def _take(self, message):
        if isinstance(message, messages.Start):
            self.start = message
        elif isinstance(message, Jobs):
            for job in message.unpack():
                self._take(job)
        elif isinstance(message, Job):
            self.jobs.append(message)
            self.open[message.request_id] = self._answer(message, self.script(message))
        elif isinstance(message, Abort):
            self.open.pop(message.request_id, None)

    def _answer(self, job, tokens):
        for count, token in enumerate(tokens, 1):
            reason = None
            if token in job.stop_token_ids:
                reason = "stop"
            elif count == job.max_tokens:
                reason = "length"
            yield Update(job.request_id, token, reason, 0)
            if reason:
                return

    def _receive(self):
        decoder = msgspec.msgpack.Decoder(messages.ToEngine)
        stream = self._connection.makefile("rb")
        with suppress(OSError), stream:
            while header := stream.read(FRAME_HEADER.size):
                self._inbox.put(decoder.decode(stream.read(*FRAME_HEADER.unpack(header))))
        self._inbox.put(None)


async def serve_through(connection, listener, model, engine_options, on_ready, options=None):
    options = replace(options or ServerOptions(), engine=engine_options)
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    service = await start_service(EngineProcess(None, reader, writer), str(model), options)
    server = Server(service, str(model), options)
    on_ready(server, service)
    try:
        await server.answer(listener)
    finally:
        writer.close()


class Scripted:
    def __init__(self, engine, port, server, service):
        self.engine = engine
        self.port = port
        self.server = server
        self.service = service
        self.url = f"http://127.0.0.1:{port}"
        self.frontend = service.frontend

    def say(self, text, *, end=True):
        tokens = self.frontend.encode(text, add_special_tokens=False)
        self.engine.script = lambda job: tokens + [self.frontend.tokenizer.eos_token_id] * end

    @property
    def prompt(self):
        return self.frontend.decode(self.engine.jobs[-1].prompt)


@contextmanager
def scripted_server(model, options, vocab_size):
    """Serve on threads of this process, and on a free loopback port."""
    ours, theirs = socket.socketpair()
    engine = ScriptedEngine(theirs, vocab_size)
    ready = SimpleQueue()
    with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
        serving = serve_through(ours, listener, model, options.engine, lambda *made: ready.put(made), options)
        threads = [threading.Thread(target=engine.run), threading.Thread(target=uvloop.run, args=(serving,))]
        for thread in threads:
            thread.daemon = True
            thread.start()
        server, service = ready.get(timeout=120)
        try:
            yield Scripted(engine, listener.getsockname()[1], server, service)
        finally:
            server.should_exit = True
            for thread in threads:
                thread.join(60)
