"""The number of connections stays within the process's file descriptors, at the cost of the idle ones."""

import asyncio
import resource
from collections import OrderedDict

from snugllm.server import limits

_OTHER_FILES = 128  # descriptors for the engine, a decode node's peers, imports, and connections on their way in or out


def allow_all_files() -> None:
    """Raise the soft limit on open files, which is often 1,024 and so below the server's limit on requests."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Crowd:
    """A crowd holds a server's connections. One is idle while it is owed no reply, even amid its headers."""

    def __init__(self, most_requests: int) -> None:
        self._most_requests = most_requests
        self._all: set[asyncio.Transport] = set()
        self._idle: OrderedDict[asyncio.Transport, None] = OrderedDict()  # the longest idle first

    def add(self, transport: asyncio.Transport) -> None:
        """Take a new connection. If that is one too many, close the one that has been idle longest, which may be it."""
        self._all.add(transport)
        self.mark_idle(transport)
        if len(self._all) > self._most_connections():
            oldest = next(each for each in self._idle if not each.get_write_buffer_size())
            self.remove(oldest)
            oldest.close()

    def remove(self, transport: asyncio.Transport) -> None:
        self._all.discard(transport)
        self._idle.pop(transport, None)

    def mark_idle(self, transport: asyncio.Transport) -> None:
        if transport in self._all:
            self._idle[transport] = None

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)

    def _most_connections(self) -> int:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files_for_connections = max(files - _OTHER_FILES, files // 2)
        return min(self._most_requests + limits.MOST_SPARE_CONNECTIONS, files_for_connections)
