"""Each rank has a NIXL agent. Nothing else imports NIXL, whose errors have no base class but Exception."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from snugllm.engine.transfer.layout import StoreRows
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.handover import RankMemory

_IDLE_MICROSECONDS = 100_000  # Traffic wakes the progress thread sooner. NIXL's wrapper sets 0, which takes a core.
_POLL_SECONDS = 1e-4


def require_nixl() -> None:
    if find_spec("nixl") is None:
        raise BadInputError("Prefill and decode nodes need NIXL, which is Snug's extra `nixl`: pip install nixl")


class Agent:
    """An agent reads other processes' memory, or lets them read its own. Any thread may use it."""

    def __init__(self, devices: str | None, *, serves: bool) -> None:
        """Over TCP a read needs the other side's help, so an agent that `serves` has a thread for that."""
        devices = devices or os.environ.get("UCX_NET_DEVICES", "lo")
        os.environ["UCX_NET_DEVICES"] = devices
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")  # or its notes of unmapped memory would pile up
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")  # or connecting to a dead machine would hold up the agent
        if torch.cuda.is_available():  # Without this, GPUs that lack NVLink would read each other over TCP.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        import nixl

        self._nixl = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = serves
        config.pthrDelay = _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        with as_bad_input(f"UCX cannot use the devices {devices}. Check --transfer-devices and UCX_TLS", Exception):
            self._agent.createBackend("UCX", {})

    def register(self, block: UntypedStorage) -> None:
        """Register memory for peers to read, or for this agent to read into."""
        gpu = block.device.index
        regions = self._nixl.nixlRegDList(self._segment(gpu), [(block.data_ptr(), block.nbytes(), gpu or 0, "")])
        with as_bad_input(f"UCX cannot reach the memory of {block.device}. Check UCX_TLS", Exception):
            self._agent.registerMem(regions, [])

    def share(self, stores: Mapping[str, StoreRows]) -> RankMemory:
        """Let peers read these stores. All pages are in one block of memory, and all snapshots in another."""
        blocks = {}
        gpu = None
        for rows in stores.values():
            block = rows.words.untyped_storage()
            blocks[block.data_ptr()] = block
            gpu = block.device.index
        for block in blocks.values():
            self.register(block)
        return RankMemory(self._agent.getLocalMD(), gpu, {name: rows.address for name, rows in stores.items()})

    def connect(self, memory: RankMemory) -> bytes:
        """Connect to one of a peer's ranks, and return its agent's name."""
        return bytes(self._agent.loadRemoteMD(memory.agent))

    def disconnect(self, name: bytes) -> None:
        with suppress(self._nixl.nixlNotFoundError):  # NIXL forgets a peer that it has seen die.
            self._agent.invalidateRemoteMD(name)

    def read(self, name: bytes, gpu: int | None, addresses: np.ndarray, sizes: np.ndarray, into: Tensor) -> Any:
        """Start to read a peer's blocks, and lay them end to end. Neighbours go as one."""
        offsets = np.cumsum(sizes) - sizes
        firsts = np.flatnonzero(np.append(True, np.diff(addresses - offsets)))
        joined_sizes = np.add.reduceat(sizes, firsts)
        ours = self._blocks(into.device.index, addresses=into.data_ptr() + offsets[firsts], sizes=joined_sizes)
        theirs = self._blocks(gpu, addresses=addresses[firsts], sizes=joined_sizes)
        request = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, name)
        with self._released_on_failure(request):
            self._agent.postXferReq(request)
        return request

    def wait(self, request: Any, seconds: float) -> bool:
        """Tell whether a read ends in time, or raise its failure. A late one goes on, as UCX cannot call it off."""
        deadline = time.monotonic() + seconds
        with self._released_on_failure(request):
            while self._agent.getXferStatus(request) == self._nixl.NIXL_IN_PROG:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        self._agent.releaseXferReq(request)
        return True

    @contextmanager
    def _released_on_failure(self, request: Any) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._agent.releaseXferReq(request)
            raise

    def _blocks(self, gpu: int | None, addresses: np.ndarray, sizes: np.ndarray) -> Any:
        table = np.stack([addresses, sizes, np.full_like(sizes, gpu or 0)], axis=1)
        return self._nixl.nixlXferDList(self._segment(gpu), table)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
