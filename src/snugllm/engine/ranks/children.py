"""Where no launcher has started the other ranks, rank 0 starts their processes."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from snugllm.spec.errors import EngineDeadError, obituary
from snugllm.spec.messages import Start, frame
from snugllm.system.site import Site
from snugllm.system.spawning import spawn_worker

_GRACE = 2  # seconds


class Children:
    """Each is a new interpreter, so the caller's script needs no guard. It ends when its socket to this one closes."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._sockets: list[socket.socket] = []

    def start(self, site: Site, start: Start) -> None:
        for rank in range(1, site.ranks):
            variables = site._replace(rank=rank, local_rank=rank).environment()
            process, connection = spawn_worker({**variables, "PYTHONPATH": os.pathsep.join(sys.path)})
            self._processes[rank] = process
            self._sockets.append(connection)
            connection.sendall(frame(start))

    def check(self) -> None:
        """Raise if a rank's process has ended."""
        for rank, process in self._processes.items():
            if process.poll() is not None:
                raise EngineDeadError(self.fate(rank))

    def fate(self, rank: int) -> str:
        """Say what became of a rank whose socket has closed."""
        if rank in self._processes:
            with suppress(subprocess.TimeoutExpired):
                return obituary(f"Rank {rank}", self._processes[rank].wait(_GRACE))
        return f"Rank {rank} has died, or its node is cut off."

    def end(self, *, at_once: bool) -> None:
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0 if at_once else _GRACE)
            process.kill()
        for process in self._processes.values():
            process.wait()
        for connection in self._sockets:
            connection.close()
