"""A puller copies pages and states from one prefill node, beside the steps."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import Extent, StoreRows, plan_reads, rows_at
from snugllm.spec.handover import Pull, Pulled, RankMemory

STALL_SECONDS = 10


class Puller:
    """Reads land in its own buffer, and never in a store. So one that was given up harms nobody if it ends late."""

    def __init__(self, agent: Agent, targets: Mapping[str, StoreRows], buffer: Tensor, rank: int) -> None:
        self._agent = agent
        self._targets = targets
        self._buffer = buffer
        self._rank = rank
        self._device = torch.get_device_module(buffer.device)
        self._stream = self._device.Stream()
        self._names: dict[bytes, bytes] = {}  # of the agents that it is connected to, by their metadata
        self._stalled: Any = None  # a read that may still write to the buffer
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="puller")
        self._thread.submit(self._warm_up).result()

    def start(self, pull: Pull, report: Callable[[Pulled], None]) -> None:
        """Queue a pull. By the time of its report, nothing more will be written to its targets."""
        self._thread.submit(lambda: report(self._pull(pull)))

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Give the thread its device, and load the copies' kernels while the stores are empty."""
        self._device.set_device(self._buffer.device)
        with self._device.stream(self._stream):
            self._buffer.zero_()
        one_of_each_type = {target.words.dtype: target for target in self._targets.values()}
        for target in one_of_each_type.values():
            self._unpack([Extent(source=target.address, target=target, heads=target.heads, rows=range(1))], [0])

    def _pull(self, pull: Pull) -> Pulled:
        started = time.monotonic()
        size = 0
        failure = None
        first = self._rank % len(pull.memories)  # so that ranks read from different copies of a latent
        memories = pull.memories[first:] + pull.memories[:first]
        try:
            self._require_buffer()
            self._disconnect(self._names.keys() - {memory.agent for memory in memories})  # The peer has restarted.
            for copy in pull.copies:
                source_indices = np.array(rows_at(copy.source), np.int64)
                for memory, extents in plan_reads(copy, self._targets, memories, room=len(self._buffer)):
                    self._read(memory, extents, source_indices)
                    self._unpack(extents, rows_at(copy.target))
                    size += sum(extent.size for extent in extents)
        except Exception as error:
            failure = str(error) or repr(error)
            if self._stalled is None:
                self._disconnect(set(self._names))
        return Pulled(request_id=pull.request_id, size=size, seconds=time.monotonic() - started, error=failure)

    def _require_buffer(self) -> None:
        stalled = self._stalled
        self._stalled = None
        with suppress(Exception):  # A read that has failed is over too.
            if stalled is not None and not self._agent.wait(stalled, seconds=0):
                self._stalled = stalled
        if self._stalled is not None:
            raise TimeoutError("an earlier read has not ended")

    def _read(self, memory: RankMemory, extents: Sequence[Extent], source_indices: np.ndarray) -> None:
        if memory.agent not in self._names:
            self._names[memory.agent] = self._agent.connect(memory)
        addresses = []
        sizes = []
        for extent in extents:
            indices = source_indices[extent.rows.start : extent.rows.stop]
            addresses.append(extent.source.address + indices * extent.row_bytes)
            sizes.append(np.full_like(indices, extent.row_bytes))
        request = self._agent.read(
            self._names[memory.agent],
            memory.gpu,
            addresses=np.concatenate(addresses),
            sizes=np.concatenate(sizes),
            into=self._buffer,
        )
        if not self._agent.wait(request, STALL_SECONDS):
            self._stalled = request
            raise TimeoutError(f"a read took over {STALL_SECONDS} s")

    @torch.inference_mode()
    def _unpack(self, extents: Sequence[Extent], target_indices: list[int]) -> None:
        with self._device.stream(self._stream):
            indices = torch.tensor(target_indices, device=self._buffer.device)
            start = 0
            for extent in extents:
                extent.unpack(raw=self._buffer[start : start + extent.size], target_indices=indices)
                start += extent.size
            done = self._device.Event()
            done.record()
        done.synchronize()

    def _disconnect(self, agents: set[bytes]) -> None:
        for agent in agents:
            self._agent.disconnect(self._names.pop(agent))
