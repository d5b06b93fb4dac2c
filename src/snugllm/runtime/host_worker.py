"""The CPU's side of the hand-off in `kernels/handoff.py`."""

import threading
import time
from collections.abc import Sequence

import torch

from snugllm.console import traceback_if_asked
from snugllm.experts.bank import Bank
from snugllm.experts.host import hosted_work
from snugllm.kernels.handoff import DONE, POSTED, STALLED, TOKENS, Mailbox

_PAUSE = 20e-6


class HostWorker:
    """A thread that polls the mailbox while it expects jobs, and sleeps otherwise."""

    def __init__(self, mailbox: Mailbox, banks: Sequence[Bank]) -> None:
        self._mailbox, self._banks = mailbox, banks
        self._jobs = threading.Semaphore(0)
        self._closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def expect(self, jobs: int) -> None:
        if jobs:
            self._jobs.release(jobs)

    def close(self) -> None:
        self._closed = True
        self._jobs.release()
        if self._thread is not threading.current_thread():
            self._thread.join()

    @torch.inference_mode()
    def _work(self) -> None:
        signals = self._mailbox.signals.numpy()
        while self._jobs.acquire():
            while not signals[POSTED] and not self._closed:
                time.sleep(_PAUSE)
            if self._closed:
                return
            bank, signals[POSTED] = self._banks[signals[POSTED] - 1], 0
            try:
                work = hosted_work(self._mailbox, bank, int(signals[TOKENS]))
                work.reference(work.output())
            except Exception:  # The runner reports it, and the GPU must not go on waiting.
                traceback_if_asked()
                signals[STALLED] = 1
            signals[DONE] = 1
