"""Requests wait for a slot or for pages in a line for each client."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator

from snugllm.scheduler.request import Request


class WaitingLines:
    """Clients take turns, and each client's requests keep their order."""

    def __init__(self) -> None:
        self._lines: OrderedDict[int, deque[Request]] = OrderedDict()  # by client, the longest unserved first
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request) -> None:
        self._lines.setdefault(request.job.client, deque()).append(request)
        self._count += 1

    def put_back(self, request: Request) -> None:
        """Put a request that has been running ahead of all that have not."""
        self._lines.setdefault(request.job.client, deque()).appendleft(request)
        self._lines.move_to_end(request.job.client, last=False)
        self._count += 1

    def remove(self, request: Request) -> None:
        """Take a request out, and send the rest of its client's line to the back."""
        client = request.job.client
        self._lines[client].remove(request)
        self._count -= 1
        if self._lines[client]:
            self._lines.move_to_end(client)
        else:
            del self._lines[client]

    def in_turn(self, running: Counter[int]) -> Iterator[Request]:
        """Give the requests in the order of admission: those of the client with the fewest `running` come first."""
        busy = []
        for client, line in self._lines.items():
            if running[client]:
                busy.append(client)
            else:
                yield from line
        for client in sorted(busy, key=running.__getitem__):
            yield from self._lines[client]
