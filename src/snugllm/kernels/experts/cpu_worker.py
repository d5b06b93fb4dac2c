"""This is the CPU's side of the hand-off in handoff.py."""

import threading
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.handoff import DONE, POSTED, STALLED, TOKENS, Mailbox
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.native_arguments import pack
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.errors import OffPlanError
from snugllm.system.console import traceback_if_asked

_PAUSE = 50e-6


class Stacks(NamedTuple):
    """These are a layer's weights, as `FusedExperts` takes them."""

    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Worker:
    """A worker's thread polls the mailbox while jobs are expected, and sleeps otherwise. It is the pool's first."""

    def __init__(
        self, mailbox: Mailbox, layers: Sequence[Stacks], scratch: Tensor, activation: Activation = SILU
    ) -> None:
        if scratch.nbytes < self.scratch_bytes(mailbox, layers):
            raise OffPlanError("The CPU's worker was given too little scratch")
        self._thread: _NativeThread | _TorchThread
        if _runs_natively(layers):
            self._thread = _NativeThread(mailbox, layers, scratch, activation)
        else:
            self._thread = _TorchThread(mailbox, layers, activation)
        self._close = weakref.finalize(self, _stop, self._thread, mailbox.signals)

    @staticmethod
    def scratch_bytes(mailbox: Mailbox, layers: Sequence[Stacks]) -> int:
        """Return the size of its scratch. Where torch does the work, it allocates this much instead."""
        distinct = {(stacks.gate_up.layout, stacks.down.layout): stacks for stacks in layers}
        jobs = [_job(mailbox, stacks, len(mailbox.x)) for stacks in distinct.values()]
        if _runs_natively(layers):
            return max(job.native_scratch() for job in jobs)
        return max(job.reference_scratch() for job in jobs)

    def expect(self, jobs: int) -> None:
        assert self._close.alive, "The worker is closed"
        if jobs:
            self._thread.expect(jobs)

    def close(self) -> None:
        """Finish the job in hand, if any, and end the thread."""
        self._close()


@torch.inference_mode()
def _stop(thread: "_NativeThread | _TorchThread", signals: Tensor) -> None:
    signals[STALLED] = 1  # A step in flight must not wait for it.
    thread.close()


def _runs_natively(layers: Sequence[Stacks]) -> bool:
    matrices = [matrix for stacks in layers for matrix in (stacks.gate_up, stacks.down)]
    return native.available() and all(map(native.can_decode, matrices))


def _job(mailbox: Mailbox, stacks: Stacks, tokens: int, activation: Activation = SILU) -> FusedExperts:
    """Return one layer's work on the mailbox's first rows."""
    # The mailbox names slots, so the table maps each to itself, and -1 to -1.
    identity = torch.tensor([*range(len(stacks.down.values)), -1], dtype=torch.int32)
    return FusedExperts(
        x=mailbox.x[:tokens],
        routing=Routing(experts=mailbox.slots[:tokens], weights=mailbox.weights[:tokens]),
        slot_of=identity,
        into=mailbox.out[:tokens],
        activation=activation,
        **stacks._asdict(),
    )


class _NativeThread:
    def __init__(self, mailbox: Mailbox, layers: Sequence[Stacks], scratch: Tensor, activation: Activation) -> None:
        self._in_use = (mailbox, layers, scratch)  # The thread has only their addresses.
        packed = []
        for stacks, guesses in zip(layers, mailbox.guesses, strict=True):
            job = _job(mailbox, stacks, len(mailbox.x), activation)
            arguments = job.native_arguments(mailbox.out, scratch=scratch)
            arguments["slot_of"] = None  # Without a table, the library takes the mailbox's slots as they are.
            arguments["guesses"] = guesses
            packed.append(pack("fused_experts", arguments))
        native.threads()
        self._handle = native.library().snug_worker_open(mailbox.signals.data_ptr(), b"".join(packed), len(packed))

    def expect(self, jobs: int) -> None:
        native.library().snug_worker_expect(self._handle, jobs)

    def close(self) -> None:
        native.library().snug_worker_close(self._handle)


class _TorchThread:
    """It serves where Snug was installed without a compiler, or the library has no decoder for a codec."""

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
            stacks = self._layers[signals[POSTED] - 1]
            signals[POSTED] = 0
            try:
                job = _job(self._mailbox, stacks, int(signals[TOKENS]), self._activation)
                job.reference(job.output())
            except Exception:  # The runner reports it, and the GPU must not go on waiting.
                traceback_if_asked()
                signals[STALLED] = 1
            signals[DONE] = 1
