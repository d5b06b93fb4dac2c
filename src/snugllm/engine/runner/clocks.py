"""A clock times one step on its device, from when it is made. The choice of drafts goes by these times."""

import time

import torch


class Clock:
    """This is the CPU's, whose work is done as it is queued."""

    def __init__(self) -> None:
        self._began = self._ended = time.perf_counter()

    def stop(self) -> None:
        self._ended = time.perf_counter()

    def seconds(self) -> float:
        """Return the time, once the work that was queued before `stop` is done."""
        return self._ended - self._began


class GpuClock(Clock):
    def __init__(self) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._events[0].record()

    def stop(self) -> None:
        self._events[1].record()

    def seconds(self) -> float:
        return float(self._events[0].elapsed_time(self._events[1])) / 1000
