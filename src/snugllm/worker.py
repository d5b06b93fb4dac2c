"""A rank's process. Its one argument is a socket to whatever started it, which it never outlives."""

import os
import signal
import socket
import sys
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from snugllm.console import be_quiet, traceback_if_asked
from snugllm.runtime.link import Link
from snugllm.spec.commands import Ending
from snugllm.spec.errors import BadInputError, describe
from snugllm.spec.messages import Failed, Load, Planned, Prepare, Ready, Start, Stop, ToEngine, Updates, frame
from snugllm.spec.site import find_site


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for whatever started it.
    inbox: SimpleQueue[ToEngine] = SimpleQueue()
    server = Link(socket.socket(fileno=int(sys.argv[1])), ToEngine, inbox.put, _die)
    server.open()
    try:
        _work(server, inbox)
    except Exception as error:
        traceback_if_asked()
        _end(server, Failed(describe(error), isinstance(error, BadInputError)))


def _work(server: Link, inbox: SimpleQueue[ToEngine]) -> None:
    from snugllm.startup import Startup  # here, so that a broken install is reported like any failure
    from snugllm.text.grammar import grammar_tokenizer

    start = inbox.get()
    assert isinstance(start, Start)
    if is_follower := find_site(start.options).rank > 0:
        be_quiet()
    startup = Startup.checked(start.model, start.options, partial(_end, server))
    if is_follower:
        startup.follow(lambda: server.send(frame(Ready())))
    server.send(frame(Planned(startup.plan.limits, startup.plan.model.vocab_size)))
    is_whole = start.options.role == "both"
    engine, node = (startup.load(), None) if is_whole else startup.load_role(lambda news: server.send(frame(news)))
    prepare = inbox.get()
    assert isinstance(prepare, Prepare)
    engine.guides.tokenizer = grammar_tokenizer(prepare.vocabulary) if prepare.vocabulary else None
    del prepare
    server.send(frame(Ready(node)))
    reported = Load()
    while True:
        while (engine.idle and engine.scheduler.load == reported) or not inbox.empty():
            message = inbox.get()
            assert not isinstance(message, Start | Prepare)
            if isinstance(message, Stop):
                return engine.close()
            engine.submit(message)
        updates, load = engine.step(), engine.scheduler.load
        if updates or load != reported:
            server.send(frame(Updates(updates, load)))
            reported = load


def _end(server: Link, ending: Ending) -> NoReturn:
    server.offer(frame(ending))
    os._exit(int(isinstance(ending, Failed)))  # After a device fault, an orderly exit can hang.


def _die(_: bool) -> NoReturn:
    """The socket closes however the server ends, so this also stops a load that nobody is waiting for."""
    if os.getpgrp() == os.getpid():  # as the server starts it: ranks and compilers that it has started go too
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main()
