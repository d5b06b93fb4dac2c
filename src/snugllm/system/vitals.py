"""What the kernel has counted for a process tells one that has stopped from one that is only silent."""

from contextlib import suppress

import psutil


class Vitals:
    """Heartbeats come from a Python thread, so they pause while native code holds the GIL, or while pages swap in.

    Some thread runs even then, if only to ask for the GIL again. In a process that is stopped or frozen, none does.
    """

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._counts: dict[int, tuple[float, ...]] = {}

    def has_run(self) -> bool:
        """Say whether any thread has run since the last call, or only lacks a core to run on."""
        earlier_counts = self._counts
        self._counts = {}
        is_runnable = False
        with suppress(psutil.NoSuchProcess, FileNotFoundError):  # A thread that ends meanwhile changes the counts too.
            for times in self._process.threads():
                thread = psutil.Process(times.id)
                self._counts[times.id] = (times.user_time, times.system_time, *thread.num_ctx_switches())
                is_runnable |= thread.status() == psutil.STATUS_RUNNING
        return is_runnable or self._counts != earlier_counts

    def waits_for_disk(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._process.status() == psutil.STATUS_DISK_SLEEP
        return False
