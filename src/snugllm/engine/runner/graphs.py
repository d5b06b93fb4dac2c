"""A bucket's passes are captured as CUDA graphs, with a cut wherever a block needs the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.engine.runner.views import unowned_view
from snugllm.kernels.operation import Run
from snugllm.model.program import Program
from snugllm.spec.step import Bucket, StepShape


class _HostWork(NamedTuple):
    work: Callable[..., None]
    tensors: list[Tensor]


class CapturedPasses:
    """The forward pass has one graph more than it has cuts. All share a pool, since only one runs at a time."""

    def __init__(self, program: Program, run: Run, bucket: Bucket, pool: torch.cuda._POOL_HANDLE) -> None:
        """Capture the passes on the current stream. Their kernels must have been loaded."""
        self._program = program
        self._pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []  # in the order in which they run
        self._cuts: list[_HostWork] = []
        self._batch = program.batch(run, bucket, self._cut)
        if bucket.drafts:
            with self._capturing():
                program.propose(self._batch)
        self._first_forward = len(self._graphs)
        with self._capturing():
            self._hidden = unowned_view(program.forward(self._batch))
        with self._capturing():
            program.accept(self._batch)

    def upload(self) -> None:
        """A graph's first replay takes longer and takes memory, so replay each once, without the host's work."""
        for graph in self._graphs:
            graph.replay()

    def propose(self) -> None:
        self._graphs[0].replay()

    def forward(self, shape: StepShape) -> None:
        for index, cut in enumerate(self._cuts, self._first_forward):
            self._graphs[index].replay()
            cut.work(shape, *cut.tensors)
        self._graphs[-2].replay()
        self._program.finish(self._batch, shape, self._hidden)

    def accept(self) -> None:
        self._graphs[-1].replay()

    def close(self) -> None:
        """Free the graphs now. The batch refers back to this object, so dropping it would wait for the collector."""
        self._graphs.clear()
        self._cuts.clear()
        del self._batch, self._program

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        self._begin_graph()
        try:
            yield
        finally:
            self._graphs[-1].capture_end()

    def _begin_graph(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _cut(self, work: Callable[..., None], /, *tensors: Tensor) -> None:
        self._graphs[-1].capture_end()
        self._cuts.append(_HostWork(work, [unowned_view(tensor) for tensor in tensors]))
        self._begin_graph()
