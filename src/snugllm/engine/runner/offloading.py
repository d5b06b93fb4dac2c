"""The runner looks after the experts in host memory through this module."""

from snugllm.kernels.experts.cpu_worker import Worker
from snugllm.kernels.experts.handoff import STALLED
from snugllm.model.experts.host import HostExperts
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.step import Bucket


class Offloading:
    """This keeps the CPU's worker running."""

    def __init__(self, host: HostExperts) -> None:
        self._host = host
        self._start()

    def expect(self, bucket: Bucket) -> None:
        """Tell the worker how many jobs a forward pass will give it. Call this before the pass is queued."""
        self.worker.expect(self._host.jobs(bucket))

    def check(self) -> None:
        """Raise an error if the GPU gave up waiting for the worker. Call this after a step is done."""
        if self._host.mailbox.signals[STALLED]:
            raise EngineDeadError("The CPU's worker for experts in host memory stopped answering.")

    def reset(self) -> None:
        """Start afresh, since an interrupted step may have left a job or a swap half done. The device must be idle."""
        self.worker.close()
        self._start()

    def _start(self) -> None:
        host = self._host
        host.reset()
        self.worker = Worker(host.mailbox, host.stacks, host.scratch, host.activation)
