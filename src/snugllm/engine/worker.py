"""A rank's process. Its one argument is a socket to whatever started it, which it never outlives."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from snugllm.engine.ranks.link import Link
from snugllm.spec.commands import Ending
from snugllm.spec.errors import BadInputError, describe
from snugllm.spec.messages import Failed, Load, Planned, Prepare, Ready, Start, Stop, ToEngine, Updates, frame
from snugllm.system.console import be_quiet, traceback_if_asked
from snugllm.system.site import find_site


def main() -> None:
    # systemd signals every process, but these are for whatever started this one, which lets requests finish first.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    inbox: SimpleQueue[ToEngine] = SimpleQueue()
    server = Link(socket.socket(fileno=int(sys.argv[1])), ToEngine, inbox.put, _die)
    server.open()
    try:
        _work(server, inbox)
    except Exception as error:
        traceback_if_asked()
        _end(server, Failed(describe(error), isinstance(error, BadInputError)))


def _work(server: Link, inbox: SimpleQueue[ToEngine]) -> None:
    # These imports are here so that a broken install is reported like any failure.
    from snugllm.engine.startup.sequence import Startup
    from snugllm.text.grammar import grammar_tokenizer

    start = inbox.get()
    assert isinstance(start, Start)
    if is_follower := find_site(start.options).rank > 0:
        be_quiet()
    startup = Startup.checked(start.model, start.options, partial(_end, server))
    if is_follower:
        threading.Thread(target=_pass_on_stop, args=(inbox, startup.ranks.ask_to_stop), daemon=True).start()
        startup.follow(lambda: server.send(frame(Ready())))
    startup.ranks.on_asked_to_stop = lambda: server.send(frame(Stop()))
    server.send(frame(Planned(startup.plan.limits, startup.plan.model.vocab_size)))
    prepare = inbox.get()  # No weights load until the server has accepted the tokeniser and the template.
    assert isinstance(prepare, Prepare)
    is_whole = start.options.role == "both"
    engine, node = (startup.load(), None) if is_whole else startup.load_role(lambda news: server.send(frame(news)))
    engine.grammars.tokenizer = grammar_tokenizer(prepare.vocabulary) if prepare.vocabulary else None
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


def _pass_on_stop(inbox: SimpleQueue[ToEngine], ask_to_stop: Callable[[], None]) -> None:
    """Under torchrun, a follower's parent sends `Stop` when it gets a signal that is meant for the whole server."""
    if isinstance(inbox.get(), Stop):
        ask_to_stop()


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
