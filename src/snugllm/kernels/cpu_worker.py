"""The CPU's half of hybrid decode: serving expert layers to a GPU through host memory that both can reach.

A job goes like this.
1. The GPU fills `x`, `slots` and `weights`, writes the number of tokens to `signals[TOKENS]`, and then the layer's
   index plus one to `signals[REQUEST]`.
2. The worker clears the request, writes each token's weighted sum to `out`, and sets `signals[DONE]` to 1.
3. The GPU reads `out`, and clears `signals[DONE]`.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.matrix import Layout, Matrix
from snugllm.kernels.moe import FusedExperts
from snugllm.kernels.route import Routing
from snugllm.spec.errors import OffPlanError

SIGNALS = 32
REQUEST, TOKENS, DONE = 0, 1, 16


class Worker:
    """A thread that polls while jobs are expected, and sleeps otherwise. It computes as the pool's first thread."""

    def __init__(
        self,
        signals: Tensor,  # [SIGNALS] int32
        x: Tensor,  # [max_tokens, hidden]
        slots: Tensor,  # [max_tokens, top_k] int32: a slot of the layer's stacks, or -1
        weights: Tensor,  # [max_tokens, top_k] float32
        out: Tensor,  # [max_tokens, hidden] float32
        layers: Sequence[tuple[Matrix, Matrix]],  # the stacks `gate_up` and `down`
        scratch: Tensor,
    ) -> None:
        max_tokens, top_k = slots.shape
        assert (signals.shape, signals.dtype, slots.dtype) == ((SIGNALS,), torch.int32, torch.int32)
        assert (weights.shape, weights.dtype, out.shape) == (slots.shape, torch.float32, x.shape)
        for gate_up, down in layers:
            assert x.shape == (max_tokens, gate_up.layout.columns)
            if scratch.nbytes < self.scratch_bytes(max_tokens, top_k, gate_up.layout, down.layout):
                raise OffPlanError("The CPU's worker was given too little scratch")

        self._thread: _NativeThread | _PythonThread
        if native.available():
            memory = (scratch.view(torch.uint8), scratch.nbytes)
            jobs = [(out, x, None, slots, None, weights, *layer, max_tokens, top_k, *memory) for layer in layers]
            self._thread = _NativeThread(signals, jobs)
        else:

            def compute(layer: int, tokens: int) -> None:
                gate_up, down = layers[layer]
                slot_of = torch.tensor([*range(len(down.values)), -1])  # whose entry at -1 is -1
                routing = Routing(slots[:tokens], weights[:tokens])
                FusedExperts(x[:tokens], routing, slot_of, gate_up, down).reference(out[:tokens])

            self._thread = _PythonThread(signals, compute)
        self._close = weakref.finalize(self, self._thread.close)

    @staticmethod
    def scratch_bytes(max_tokens: int, top_k: int, gate_up: Layout, down: Layout) -> int:
        return native.experts_scratch(max_tokens, top_k, gate_up, down)

    def expect(self, jobs: int) -> None:
        """Add to the jobs outstanding."""
        assert self._close.alive, "The worker is closed"
        self._thread.expect(jobs)

    def close(self) -> None:
        """Finish the job in hand, if any, and end the thread."""
        self._close()


class _NativeThread:
    def __init__(self, signals: Tensor, jobs: Sequence[Sequence[native.Argument]]) -> None:
        self._in_use = (signals, jobs)  # The thread has only their addresses.
        native.threads()
        self._handle = native.library().snug_worker_open(
            signals.data_ptr(), b"".join(map(native.pack, jobs)), len(jobs)
        )

    def expect(self, jobs: int) -> None:
        native.library().snug_worker_expect(self._handle, jobs)

    def close(self) -> None:
        native.library().snug_worker_close(self._handle)


class _PythonThread:
    """The slow path, where Snug was installed without a compiler."""

    def __init__(self, signals: Tensor, compute: Callable[[int, int], None]) -> None:
        self._signals, self._compute = signals.numpy(), compute
        self._outstanding = threading.Semaphore(0)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="snug-experts", daemon=True)
        self._thread.start()

    def expect(self, jobs: int) -> None:
        if jobs:
            self._outstanding.release(jobs)

    def close(self) -> None:
        self._closing = True
        self._outstanding.release()
        self._thread.join()

    @torch.inference_mode()
    def _serve(self) -> None:
        signals = self._signals
        while self._outstanding.acquire() and not self._closing:
            while not (request := int(signals[REQUEST])):
                if self._closing:
                    return
                time.sleep(50e-6)
            signals[REQUEST] = 0
            self._compute(request - 1, int(signals[TOKENS]))
            signals[DONE] = 1
