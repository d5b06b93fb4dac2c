"""Pulling pages from one prefill node, beside the steps."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import LayerCache, Piece, reads
from snugllm.spec.handover import Pool, Pull, Pulled

STALL_SECONDS = 10


class Puller:
    """Reads land in its own buffer, and never in the pool. So one that was given up harms nobody if it ends late."""

    def __init__(self, agent: Agent, caches: Sequence[LayerCache | None], buffer: Tensor, rank: int) -> None:
        self._agent, self._caches, self._buffer, self._rank = agent, caches, buffer, rank
        self._device = torch.get_device_module(buffer.device)
        self._stream = self._device.Stream()
        self._names: dict[bytes, bytes] = {}  # of the agents that it is connected to, by their metadata
        self._stalled: Any = None  # a read that may still write to the buffer
        self._thread = ThreadPoolExecutor(1, "lane")
        self._thread.submit(self._rehearse).result()

    def start(self, pull: Pull, report: Callable[[Pulled], None]) -> None:
        """By the time of the report, nothing more will be written to the pages."""
        self._thread.submit(lambda: report(self._pull(pull)))

    @torch.inference_mode()
    def _rehearse(self) -> None:
        """Give the thread its device, and load the copy's kernel while the pool is empty."""
        self._device.set_device(self._buffer.device)
        with self._device.stream(self._stream):
            self._buffer.zero_()
        ours = [Piece(each.slab, each, each.heads, slice(0, 1)) for each in self._caches if each]
        self._unpack(ours[:1], [0])

    def _pull(self, pull: Pull) -> Pulled:
        started, size, pools = time.monotonic(), 0, pull.source.pools
        turn = self._rank % len(pools)  # so that ranks read from different copies of a latent
        theirs = np.array(pull.source.pages, np.int64)
        try:
            self._require_buffer()
            self._disconnect(self._names.keys() - {pool.agent for pool in pools})  # The peer has started again.
            for pool, pieces in reads(self._caches, pools[turn:] + pools[:turn], len(theirs), len(self._buffer)):
                self._read(pool, pieces, theirs)
                self._unpack(pieces, pull.pages)
                size += sum(piece.size for piece in pieces)
        except Exception as error:
            if self._stalled is None:
                self._disconnect(set(self._names))
            return Pulled(pull.request_id, size, time.monotonic() - started, str(error) or repr(error))
        return Pulled(pull.request_id, size, time.monotonic() - started)

    def _require_buffer(self) -> None:
        stalled, self._stalled = self._stalled, None
        with suppress(Exception):  # A read that has failed is over too.
            if stalled is not None and not self._agent.wait(stalled, 0):
                self._stalled = stalled
        if self._stalled is not None:
            raise TimeoutError("an earlier read has not ended")

    def _read(self, pool: Pool, pieces: list[Piece], theirs: np.ndarray) -> None:
        if pool.agent not in self._names:
            self._names[pool.agent] = self._agent.connect(pool)
        addresses = [piece.slab.address + theirs[piece.pages] * piece.page_bytes for piece in pieces]
        sizes = np.repeat([piece.page_bytes for piece in pieces], list(map(len, addresses)))
        request = self._agent.read(self._names[pool.agent], pool.gpu, np.concatenate(addresses), sizes, self._buffer)
        if not self._agent.wait(request, STALL_SECONDS):
            self._stalled = request
            raise TimeoutError(f"a read took over {STALL_SECONDS} s")

    @torch.inference_mode()
    def _unpack(self, pieces: list[Piece], pages: list[int]) -> None:
        with self._device.stream(self._stream):
            ours, start = torch.tensor(pages, device=self._buffer.device), 0
            for piece in pieces:
                piece.unpack(self._buffer[start : start + piece.size], ours)
                start += piece.size
            done = self._device.Event()
            done.record()
        done.synchronize()

    def _disconnect(self, agents: set[bytes]) -> None:
        for agent in agents:
            self._agent.disconnect(self._names.pop(agent))
