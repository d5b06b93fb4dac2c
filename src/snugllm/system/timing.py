"""This times work by the host's clock."""

import math
import time
from collections.abc import Callable


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """Return the time of one call."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def repeated_seconds(
    work: Callable[[], object], *, patience: float, least: int = 1, most: float = math.inf
) -> list[float]:
    """Return the time of each call. There are `least` to `most` calls, which end once they have taken `patience`."""
    times = [seconds(work) for _ in range(least)]
    while len(times) < most and sum(times) < patience:
        times.append(seconds(work))
    return times
