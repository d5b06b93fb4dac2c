"""The engine's process under `snug serve`. Its one argument is a socket to the server, which it never outlives."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from snugllm.console import traceback_if_asked
from snugllm.spec.errors import BadInputError, describe
from snugllm.spec.messages import FRAME_HEADER, Failed, Load, Planned, Prepare, Ready, Start, ToEngine, Updates, frame


def main() -> None:
    server = socket.socket(fileno=int(sys.argv[1]))
    inbox: SimpleQueue[ToEngine] = SimpleQueue()
    threading.Thread(target=_receive, args=(server, inbox), daemon=True).start()
    try:
        _work(server, inbox)
    except Exception as error:
        traceback_if_asked()
        with suppress(OSError):
            server.sendall(frame(Failed(describe(error), isinstance(error, BadInputError))))
        os._exit(1)  # After a device fault, an orderly exit can hang.


def _work(server: socket.socket, inbox: SimpleQueue[ToEngine]) -> None:
    from snugllm.startup import Startup  # here, so that a broken install is reported like any failure
    from snugllm.text.grammar import grammar_tokenizer

    start = inbox.get()
    assert isinstance(start, Start)
    startup = Startup.checked(start.model, start.options)
    server.sendall(frame(Planned(startup.plan.limits, startup.plan.model.vocab_size)))
    engine = startup.load()
    prepare = inbox.get()
    assert isinstance(prepare, Prepare)
    engine.guides.tokenizer = grammar_tokenizer(prepare.vocabulary) if prepare.vocabulary else None
    del prepare
    server.sendall(frame(Ready()))
    reported = Load()
    while True:
        while (engine.idle and engine.scheduler.load == reported) or not inbox.empty():
            message = inbox.get()
            assert not isinstance(message, Start | Prepare)
            engine.submit(message)
        updates, load = engine.step(), engine.scheduler.load
        if updates or load != reported:
            server.sendall(frame(Updates(updates, load)))
            reported = load


def _receive(server: socket.socket, inbox: SimpleQueue[ToEngine]) -> None:
    """The socket closes however the server ends, so this also stops a load that nobody is waiting for."""
    decoder: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)
    stream = server.makefile("rb")
    try:
        while header := stream.read(FRAME_HEADER.size):
            inbox.put(decoder.decode(stream.read(*FRAME_HEADER.unpack(header))))
    finally:
        if os.getpgrp() == os.getpid():  # as the server starts it: a compiler that it has started goes too
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


if __name__ == "__main__":
    main()
