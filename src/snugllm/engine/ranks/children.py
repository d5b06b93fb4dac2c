"""The processes of the other ranks, where no launcher has started them."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from snugllm.spec.errors import EngineDeadError, obituary
from snugllm.spec.messages import Start, frame
from snugllm.system.site import Site

_GRACE = 2  # seconds


class Children:
    """Each is a new interpreter, so the caller's script needs no guard. It ends when its socket to this one closes."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._sockets: list[socket.socket] = []

    def start(self, site: Site, start: Start) -> None:
        for rank in range(1, site.ranks):
            told = site._replace(rank=rank, local_rank=rank).environment()
            ours, theirs = socket.socketpair()
            self._sockets.append(ours)
            with theirs:
                self._processes[rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "snugllm.engine.worker", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **told, "PYTHONPATH": os.pathsep.join(sys.path)},
                )
            ours.sendall(frame(start))

    def check(self) -> None:
        for rank, process in self._processes.items():
            if process.poll() is not None:
                raise EngineDeadError(self.fate(rank))

    def fate(self, rank: int) -> str:
        """Of a rank whose socket has closed."""
        if process := self._processes.get(rank):
            with suppress(subprocess.TimeoutExpired):
                return obituary(f"Rank {rank}", process.wait(_GRACE))
        return f"Rank {rank} has died, or its node is cut off."

    def end(self, *, at_once: bool) -> None:
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0 if at_once else _GRACE)
            process.kill()
        for process in self._processes.values():
            process.wait()
        for each in self._sockets:
            each.close()
