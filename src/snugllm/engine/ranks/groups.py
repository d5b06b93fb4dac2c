"""A group runs the collectives among the ranks. No group is torch's default one, which stays the caller's to use."""

import ipaddress
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from snugllm.spec.commands import PATIENCE
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.sizes import MIB
from snugllm.system.site import Site

# This is the wait for ranks that still answer, and yet do not arrive at a collective. It can be short, since all do
# about the same work between two collectives.
_PATIENCE = PATIENCE + 5
_STUCK = f"A collective among the ranks has not finished in {_PATIENCE} s, so a rank or the link to it has stalled."


class RankGroup(ABC):
    """A rank's group joins it to all the others, through gloo or NCCL."""

    def __init__(self) -> None:
        self._aborted = threading.Event()

    @abstractmethod
    def sum(self, part: Tensor) -> None:
        """Add up every rank's `part` in place, in the order of the current stream."""

    @abstractmethod
    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the values that `tensor` has on rank 0."""

    def watch(self, fail: Callable[[str], None]) -> None:
        """From now on, call `fail` if a collective never finishes and its caller would not be told."""
        return

    def abort(self) -> None:
        """Give up on the other ranks. Any thread may call this."""
        self._aborted.set()


class GlooGroup(RankGroup):
    """gloo works in host memory, so no CUDA graph can hold its collectives."""

    def __init__(self, store: Store, site: Site, address: str) -> None:
        super().__init__()
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Without a device, gloo would listen at the address of the machine's name.
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=_PATIENCE)
        self._gloo = gloo(store, site.rank, site.ranks, options)

    def sum(self, part: Tensor) -> None:
        self._run_on_host(self._gloo.allreduce, part)

    def broadcast(self, tensor: Tensor) -> None:
        self._run_on_host(self._gloo.broadcast, tensor)

    def _run_on_host(self, collective: Callable[[list[Tensor]], dist.Work], tensor: Tensor) -> None:
        staged = tensor.cpu()
        try:
            collective([staged]).wait()
        except RuntimeError as error:
            self._aborted.wait(2)  # If a rank has ended, its link is about to say which, and why.
            raise EngineDeadError(
                f"A rank has stalled or is cut off, so a collective failed: {error}\n"
                "If it is only slow, lower --max-num-batched-tokens."
            ) from error
        tensor.copy_(staged)


class NcclGroup(RankGroup):
    """NCCL's collectives go in the caller's stream, where a graph can capture them and no tensor has to be kept."""

    def __init__(self, store: Store, site: Site, address: str) -> None:
        super().__init__()
        self._device = torch.device("cuda", torch.cuda.current_device())
        # torch would end the whole process on a fault, and under `LLM` that is the caller's.
        settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
        if ipaddress.ip_address(address).is_loopback:
            settings["NCCL_SOCKET_IFNAME"] = "lo"
        with _environment_defaults(settings):
            self._nccl = _connect_nccl(store, site, self._device)

        self._sum_options = dist.AllreduceOptions()
        self._sum_options.asyncOp = False
        self._broadcast_options = dist.BroadcastOptions()
        self._broadcast_options.asyncOp = False
        self._queued: deque[torch.cuda.Event] | None = None  # an event after each collective, once they are watched

        # Links are made at their first use, and a bad one hangs it. That must not wait for warm-up, which has no limit.
        for size in (1, MIB):
            probe = torch.zeros(size, device=self._device)
            self.sum(probe)
            self.broadcast(probe)
        torch.cuda.synchronize()

    def sum(self, part: Tensor) -> None:
        self._nccl.allreduce([part], self._sum_options)
        self._record_queued()

    def broadcast(self, tensor: Tensor) -> None:
        self._nccl.broadcast([tensor], self._broadcast_options)
        self._record_queued()

    def watch(self, fail: Callable[[str], None]) -> None:
        """Start a thread that calls `fail` if the queued collectives stop finishing.

        torch's own watchdog cannot see into a graph. A step's broadcast follows its graph, and stands for it.
        """
        self._queued = deque()
        threading.Thread(target=self._watch, args=(self._queued, fail), daemon=True).start()

    def abort(self) -> None:
        """Collectives on the device give up at once, but this returns only when the graphs that hold any are gone."""
        super().abort()
        with suppress(RuntimeError):
            self._nccl.abort()

    def _record_queued(self) -> None:
        if self._queued is not None:
            self._queued.append(torch.cuda.current_stream().record_event())

    def _watch(self, queued: deque[torch.cuda.Event], fail: Callable[[str], None]) -> None:
        torch.cuda.set_device(self._device)  # A new thread would make a context on the first GPU.
        seconds_stuck = 0
        while not self._aborted.wait(1):
            seconds_stuck = seconds_stuck + 1 if queued else 0
            while queued and queued[0].query():
                queued.popleft()
                seconds_stuck = 0
            if seconds_stuck > _PATIENCE:
                fail(_STUCK)


def _connect_nccl(store: Store, site: Site, device: torch.device) -> Any:
    """Make torch's NCCL backend, on this rank's GPU."""
    backend: Any = dist.ProcessGroupNCCL
    if dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None):
        # From torch 2.16 on, it connects as it is made, and guesses the GPU from the rank unless it is given one.
        return backend(store, site.rank, site.ranks, backend.Options(), device)
    nccl = backend(store, site.rank, site.ranks, backend.Options())
    nccl.eager_connect_single_device(device)
    return nccl


@contextmanager
def _environment_defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of these variables that are not set, and remove them afterwards, so that later programs lack them."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
