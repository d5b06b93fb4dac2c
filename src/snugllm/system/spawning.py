"""A server starts its engine, and rank 0 its other ranks, as workers that hold one end of a socket."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from snugllm.spec.server_options import KEY_VARIABLE

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def spawn_worker(
    variables: Mapping[str, str] | None = None, *, own_session: bool = False
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a worker in a new interpreter, and return it with a socket to it. It ends when that socket closes.

    It has this process's environment with `variables`, but never the API key. In its `own_session`, whatever it starts
    is in its process group.
    """
    environment = {**os.environ, **(variables or {})}
    environment.pop(KEY_VARIABLE, None)
    ours, theirs = socket.socketpair()
    # The worker inherits the signals to stop as blocked, so that none ends it even while Python starts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "snugllm.engine.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=own_session,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return process, ours
