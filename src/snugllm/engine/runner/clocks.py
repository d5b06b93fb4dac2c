"""A step takes the time from the end of the one before it to its own, and the choice of drafts goes by that.

So it counts the host's work too, where the device has to wait for it.
"""

import time

import torch


class StepEnd:
    """This is the CPU's, whose work is done as it is queued."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def wait(self) -> None:
        """Return once the work that was queued before this is done."""

    def seconds_since(self, earlier: "StepEnd") -> float:
        return self._time - earlier._time


class GpuStepEnd(StepEnd):
    def __init__(self, *, sleeps: bool) -> None:
        self._event = torch.cuda.Event(enable_timing=True, blocking=sleeps)
        self._event.record()

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: StepEnd) -> float:
        assert isinstance(earlier, GpuStepEnd)
        return float(earlier._event.elapsed_time(self._event)) / 1000
