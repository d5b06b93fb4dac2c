"""Watching the memory of a process and its children."""

import threading
import time
from contextlib import suppress

import psutil
import pynvml


class Peaks(threading.Thread):
    """In bytes: of GPU memory as NVML reads it, and of the resident set, libraries included."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.gpu = self.host = 0
        self._root = psutil.Process(pid)
        pynvml.nvmlInit()
        self.start()

    def run(self) -> None:
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        while self._root.is_running():
            with suppress(psutil.NoSuchProcess):
                family = {each.pid: each for each in (self._root, *self._root.children(recursive=True))}
                users = (user for card in cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card))
                self.gpu = max(self.gpu, sum(user.usedGpuMemory for user in users if user.pid in family))
                self.host = max(self.host, sum(each.memory_info().rss for each in family.values()))
            time.sleep(0.01)
