"""This is a rank's process. Its one argument is a socket to whatever started it, which it never outlives."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from snugllm.engine.ranks.link import Link
from snugllm.spec.commands import Ending
from snugllm.spec.errors import describe
from snugllm.spec.messages import (
    Failed,
    FromEngine,
    Planned,
    Prepare,
    Ready,
    Start,
    Stop,
    ToEngine,
    Updates,
    frame,
)
from snugllm.system.console import be_quiet, show_notices, traceback_if_asked
from snugllm.system.site import find_site
from snugllm.system.spawning import STOP_SIGNALS

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from snugllm.engine.loop import Engine


def main() -> None:
    show_notices()
    # systemd signals every process, but these are for whatever started this one, which lets requests finish first.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    inbox: SimpleQueue[ToEngine] = SimpleQueue()
    server = Link(socket.socket(fileno=int(sys.argv[1])), ToEngine, inbox.put, _die)
    server.open()
    try:
        _work(server, inbox)
    except Exception as error:
        traceback_if_asked()
        _end(server, Failed.of(error, describe(error)))


def _work(server: Link, inbox: SimpleQueue[ToEngine]) -> None:
    # This import is here so that a broken install is reported like any failure.
    from snugllm.engine.startup.sequence import Startup

    def tell_server(message: FromEngine) -> None:
        server.send(frame(message))

    start = inbox.get()
    assert isinstance(start, Start)
    is_follower = find_site(start.options).rank > 0
    if is_follower:
        be_quiet()
    startup = Startup.checked(start.model, start.options, on_end=partial(_end, server))
    if is_follower:
        threading.Thread(target=_pass_on_stop, args=(inbox, startup.ranks.ask_to_stop), daemon=True).start()
        startup.follow(on_ready=lambda: tell_server(Ready()))
    startup.ranks.on_asked_to_stop = lambda: tell_server(Stop())
    tell_server(Planned(startup.plan.limits, startup.plan.model.vocab_size))
    tokenizer = _await_tokenizer(inbox)
    if start.options.role == "both":
        engine = startup.load(lambda: tokenizer)
        tell_server(Ready())
    else:
        engine, node = startup.load_role(lambda: tokenizer, tell_server)
        tell_server(Ready(node))
    _serve(engine, inbox, tell_server)


def _await_tokenizer(inbox: SimpleQueue[ToEngine]) -> "LLTokenizer | None":
    """Return the grammars' tokeniser. No weights load until the server has accepted the tokeniser and the template."""
    from snugllm.text.grammar import grammar_tokenizer

    prepare = inbox.get()
    assert isinstance(prepare, Prepare)
    return grammar_tokenizer(prepare.vocabulary) if prepare.vocabulary else None


def _serve(engine: "Engine", inbox: SimpleQueue[ToEngine], tell_server: Callable[[FromEngine], None]) -> None:
    """Take the server's messages between steps, until it says to stop."""
    reported = engine.scheduler.load
    while True:
        while (engine.idle and engine.scheduler.load == reported) or not inbox.empty():
            message = inbox.get()
            assert not isinstance(message, Start | Prepare)
            if isinstance(message, Stop):
                engine.close()
                return
            engine.submit(message)
        updates = engine.step()
        load = engine.scheduler.load
        if updates or load != reported:
            tell_server(Updates(updates, load))
            reported = load


def _pass_on_stop(inbox: SimpleQueue[ToEngine], ask_to_stop: Callable[[], None]) -> None:
    """Under torchrun, a follower's parent sends `Stop` when it gets a signal that is meant for the whole server."""
    if isinstance(inbox.get(), Stop):
        ask_to_stop()


def _end(server: Link, ending: Ending) -> NoReturn:
    server.offer(frame(ending))
    os._exit(int(isinstance(ending, Failed)))  # After a device fault, an orderly exit can hang.


def _die(_: bool) -> NoReturn:
    """End at once. The socket closes however the server ends, so this also stops a load that nobody waits for."""
    if os.getpgrp() == os.getpid():  # as the server starts it: ranks and compilers that it has started go too
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main()
