"""An engine under test lives in a process of its own, which may have another Python and need not have Snug.

Its module ends by calling `obey`, and the benchmark calls its methods through `started`.
"""

import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from mix import Request

Tokens = list[list[int]]
Sampling = Mapping[str, float]

MOST_REQUESTS = 256
CACHED_TOKENS = 2**17
_REST = 0.05  # seconds before a timed call, since an engine may work on after it has answered


class Setup(NamedTuple):
    folder: str  # holds config.json
    batches: Sequence[int]  # that it will decode
    prompts: Sequence[int]  # the lengths of those that it will get alone
    has_mix: bool  # whether it will get steps of every size
    longest: int  # request
    options: Mapping[str, Any]  # in the engine's own terms


class Engine(ABC):
    @abstractmethod
    def describe(self) -> str:
        """Return its version, and the settings that matter."""

    @abstractmethod
    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        """Return answers of exactly this length."""

    def timed(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> tuple[float, Tokens]:
        time.sleep(_REST)
        start = time.perf_counter()
        answers = self.generate(prompts, new_tokens, sampling)
        seconds = time.perf_counter() - start
        assert all(len(answer) == new_tokens for answer in answers)
        return seconds, answers

    def routing(self, prompt: list[int]) -> list[Tokens]:
        """Return the experts that each layer chooses for each token of a long prompt, if the engine can tell."""
        return []


class SteppedEngine(Engine):
    """This kind of engine takes requests between its steps."""

    @abstractmethod
    def submit(self, number: int, request: Request, sampling: Sampling) -> None:
        """Add a request."""

    @abstractmethod
    def step(self) -> int:
        """Go on for a while, and return how many requests have ended."""

    def serve(self, requests: Sequence[Request], clients: int, sampling: Sampling) -> float:
        """Return the seconds for all requests, if each client sends its next as soon as its last has ended."""
        start = time.perf_counter()
        sent = 0
        ended = 0
        while ended < len(requests):
            while sent < min(ended + clients, len(requests)):
                self.submit(sent, requests[sent], sampling)
                sent += 1
            ended += self.step()
        return time.perf_counter() - start


def obey(make: Callable[[Setup], Engine]) -> None:
    """Be the engine's process, until the benchmark closes the pipe."""
    pipe = Connection(int(sys.argv[1]))
    engine = make(pipe.recv())
    with suppress(EOFError):
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(engine, method)(*args))


class _Remote:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self._pipe.send((method, args))
            return self._pipe.recv()

        return call


@contextmanager
def started(module: str, setup: Setup, python: str = sys.executable) -> Iterator[Engine]:
    """Start the engine of this module. If it fails, it prints why, and a call raises EOFError."""
    ours, theirs = Pipe()
    command = [python, "-m", module, str(theirs.fileno())]
    with subprocess.Popen(command, cwd=Path(__file__).parent, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        ours.send(setup)
        yield cast(Engine, _Remote(ours))
