"""The CPU's side of the hand-off in handoff.py."""

import threading
import time
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.handoff import DONE, POSTED, STALLED, TOKENS, Mailbox
from snugllm.kernels.experts.route import Routing
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.errors import OffPlanError
from snugllm.system.console import traceback_if_asked

Stacks: TypeAlias = tuple[Matrix, Matrix]
"""A layer's `gate_up` and `down`."""

_PAUSE = 50e-6


class Worker:
    """A thread that polls the mailbox while jobs are expected, and sleeps otherwise. It is the pool's first."""

    def __init__(
        self, mailbox: Mailbox, layers: Sequence[Stacks], scratch: Tensor, activation: Activation = SILU
    ) -> None:
        if scratch.nbytes < self.scratch_bytes(mailbox, layers):
            raise OffPlanError("The CPU's worker was given too little scratch")
        self._thread: _NativeThread | _SlowThread
        if native.available():
            self._thread = _NativeThread(mailbox, layers, scratch, activation)
        else:
            self._thread = _SlowThread(mailbox, layers, activation)
        self._close = weakref.finalize(self, _stop, self._thread, mailbox.signals)

    @staticmethod
    def scratch_bytes(mailbox: Mailbox, layers: Sequence[Stacks]) -> int:
        """On the slow path torch allocates this much instead, and the scratch is never touched."""
        kinds = {(gate_up.layout, down.layout): (gate_up, down) for gate_up, down in layers}
        jobs = [_job(mailbox, stacks, len(mailbox.x)) for stacks in kinds.values()]
        return max(job.native_scratch() if native.available() else job.reference_scratch() for job in jobs)

    def expect(self, jobs: int) -> None:
        assert self._close.alive, "The worker is closed"
        if jobs:
            self._thread.expect(jobs)

    def close(self) -> None:
        """Finish the job in hand, if any, and end the thread."""
        self._close()


@torch.inference_mode()
def _stop(thread: "_NativeThread | _SlowThread", signals: Tensor) -> None:
    signals[STALLED] = 1  # A step in flight must not wait for it.
    thread.close()


def _job(mailbox: Mailbox, stacks: Stacks, tokens: int, activation: Activation = SILU) -> FusedExperts:
    """The mailbox names slots, so the table maps each to itself, and -1 to -1."""
    x, slots, weights, out = (rows[:tokens] for rows in mailbox[1:])
    identity = torch.tensor([*range(len(stacks[0].values)), -1], dtype=torch.int32)
    return FusedExperts(x, Routing(slots, weights), identity, *stacks, into=out, activation=activation)


class _NativeThread:
    def __init__(self, mailbox: Mailbox, layers: Sequence[Stacks], scratch: Tensor, activation: Activation) -> None:
        self._in_use = (mailbox, layers, scratch)  # The thread has only their addresses.
        signals, x, slots, weights, out = mailbox
        jobs = [
            (out, x, None, slots, None, weights, *each, *slots.shape, activation, scratch, scratch.nbytes)
            for each in layers
        ]
        native.threads()
        self._handle = native.library().snug_worker_open(
            signals.data_ptr(), b"".join(map(native.pack, jobs)), len(jobs)
        )

    def expect(self, jobs: int) -> None:
        native.library().snug_worker_expect(self._handle, jobs)

    def close(self) -> None:
        native.library().snug_worker_close(self._handle)


class _SlowThread:
    """Where Snug was installed without a compiler."""

    def __init__(self, mailbox: Mailbox, layers: Sequence[Stacks], activation: Activation) -> None:
        self._mailbox = mailbox
        self._layers = layers
        self._activation = activation
        self._outstanding = threading.Semaphore(0)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def expect(self, jobs: int) -> None:
        self._outstanding.release(jobs)

    def close(self) -> None:
        self._closing = True
        self._outstanding.release()
        if self._thread is not threading.current_thread():  # as it is if the garbage collector closes it
            self._thread.join()

    @torch.inference_mode()
    def _serve(self) -> None:
        signals = self._mailbox.signals.numpy()
        while self._outstanding.acquire():
            while not signals[POSTED] and not self._closing:
                time.sleep(_PAUSE)
            if self._closing:
                return
            stacks, signals[POSTED] = self._layers[signals[POSTED] - 1], 0
            try:
                job = _job(self._mailbox, stacks, int(signals[TOKENS]), self._activation)
                job.reference(job.output())
            except Exception:  # The runner reports it, and the GPU must not go on waiting.
                traceback_if_asked()
                signals[STALLED] = 1
            signals[DONE] = 1
