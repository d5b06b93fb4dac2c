"""A batch that takes long shows how many of its answers are done."""

import threading
import time
from collections.abc import Iterator, Sequence

from snugllm.system.console import progress_bar
from snugllm.text.generation import Generation

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_COUNTS = 0.1  # A count looks at every answer, which is too much for each step of a large batch.

_terminal = threading.Lock()  # Of several threads' batches, only one has a bar.


def take_steps(steps: Iterator[None], generations: Sequence[Generation], *, may_show: bool) -> None:
    """Take all the steps, under a bar if it `may_show` one for several answers that are not soon done."""
    wants_bar = may_show and len(generations) > 1
    deadline = time.monotonic() + _QUIET_SECONDS
    for _ in steps:
        if wants_bar and time.monotonic() >= deadline and _terminal.acquire(blocking=False):
            try:
                _take_under_bar(steps, generations)
            finally:
                _terminal.release()


def _take_under_bar(steps: Iterator[None], generations: Sequence[Generation]) -> None:
    with progress_bar(f"Generating {len(generations):,} answers", len(generations)) as advance:
        shown = 0
        next_count = 0.0
        for _ in steps:
            if time.monotonic() >= next_count:
                done = sum(generation.finish_reason is not None for generation in generations)
                advance(done - shown)
                shown = done
                next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        advance(len(generations) - shown)
