"""Keeping experts in host memory going: the CPU's worker, and placement."""

from snugllm.kernels.experts.cpu_worker import Worker
from snugllm.kernels.experts.handoff import STALLED
from snugllm.model.experts.host import HostExperts
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.step import StepShape


class Offloading:
    def __init__(self, host: HostExperts) -> None:
        self._host = host
        self._start()

    def expect(self, shape: StepShape) -> None:
        """Before a forward pass is queued."""
        self.worker.expect(self._host.jobs(shape))

    def rebalance(self, shape: StepShape) -> None:
        """Before a step is queued. Streamed ones leave no counts, and take as long wherever experts are."""
        if self._host.mover and self._host.jobs(shape):
            self._host.mover.before_step()

    def check(self) -> None:
        """After a step is done."""
        if self._host.mailbox.signals[STALLED]:
            raise EngineDeadError("The CPU's worker for experts in host memory stopped answering.")

    def reset(self) -> None:
        """With the device idle. An interrupted step may have left a job or a swap half done."""
        self.worker.close()
        self._start()

    def _start(self) -> None:
        host = self._host
        host.mailbox.signals.zero_()
        self.worker = Worker(host.mailbox, host.stacks, host.scratch)
        if host.mover:
            host.mover.reset()
