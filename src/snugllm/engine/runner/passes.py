"""A runner takes each step through the program in three passes, with the sampler between the last two."""

from typing import Protocol

from snugllm.kernels.operation import Run
from snugllm.model.batch import at_once
from snugllm.model.program import Program
from snugllm.spec.step import Bucket, StepShape


class Passes(Protocol):
    """These compute the step of one bucket whose inputs are on the device."""

    def propose(self) -> None:
        """Draft, in a bucket that has drafts."""

    def forward(self, shape: StepShape) -> None:
        """Compute the step up to its logits."""

    def accept(self) -> None:
        """Take the samples."""


class EagerPasses:
    """These run the model's Python, for one step of this shape."""

    def __init__(self, program: Program, run: Run, bucket: Bucket, shape: StepShape) -> None:
        self._program = program
        self._batch = program.batch(run, bucket, at_once(shape))

    def propose(self) -> None:
        self._program.propose(self._batch)

    def forward(self, shape: StepShape) -> None:
        self._program.finish(self._batch, shape, self._program.forward(self._batch))

    def accept(self) -> None:
        self._program.accept(self._batch)


class OnlyAccepting(EagerPasses):
    """A step that only samples was computed earlier, and all but its slots' last samples are up to date."""

    def accept(self) -> None:
        self._program.slots.accept(self._batch, self._program.sampler)
