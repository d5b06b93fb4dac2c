"""Running experts that live in host memory on the GPU, for a step with many tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena
from snugllm.spec.sizes import round_up

_BUFFERS = 2


class _Piece(NamedTuple):
    """Some of a bank's slots, and the buffer that they go through."""

    bank: Bank
    slots: range
    buffer: Bank


class Streamer:
    """All the banks go through two buffers, piece by piece: one is filled while the other is in use."""

    def __init__(self, arena: Arena, banks: Sequence[Bank], buffer_bytes: int) -> None:
        self._pieces: list[_Piece] = []
        self.turns: dict[Bank, range] = {}  # each bank's places in `_pieces`
        buffers: dict[Any, list[Bank]] = {}  # Layers that differ in format cannot share them.
        for bank in banks:
            size = min(len(bank), max(1, buffer_bytes // bank.expert_bytes))
            kind = (size, bank.gate_up.layout, bank.down.layout, len(bank.tensors))
            if kind not in buffers:
                buffers[kind] = [_buffer(arena, bank, size) for _ in range(_BUFFERS)]
            first = len(self._pieces)
            for start in range(0, len(bank), size):
                buffer = buffers[kind][len(self._pieces) % _BUFFERS]
                self._pieces.append(_Piece(bank, range(len(bank))[start : start + size], buffer))
            self.turns[bank] = range(first, len(self._pieces))
        self._device = arena.module
        self._stream = self._device.Stream()
        self._filled = [self._device.Event() for _ in range(_BUFFERS)]

    def begin(self) -> None:
        for index in range(_BUFFERS):
            self._fetch(index)

    def __call__(self, run: Run, bank: Bank, x: Tensor, routing: Routing, total: Tensor | None) -> Tensor:
        """As `bank(...)` would. Banks must come in their order, after `begin`."""
        total = torch.zeros_like(x, dtype=torch.float32) if total is None else total.float()
        turns = self.turns[bank]
        tables = _tables(bank, len(self._pieces[turns.start].buffer))
        for index in turns:
            self._filled[index % _BUFFERS].wait()
            replace(self._pieces[index].buffer, slot_of=tables[index - turns.start])(run, x, routing, total, into=total)
            self._fetch(index + _BUFFERS)
        return total.to(x.dtype)

    def _fetch(self, index: int) -> None:
        if index >= len(self._pieces):
            return
        bank, slots, buffer = self._pieces[index]
        self._stream.wait_stream(self._device.current_stream())  # for the buffer's last user
        with self._device.stream(self._stream):
            for target, source in zip(buffer.tensors, bank.tensors, strict=True):
                target[: len(slots)].copy_(source[slots.start : slots.stop], non_blocking=True)
            self._filled[index % _BUFFERS].record()


def _tables(bank: Bank, size: int) -> Tensor:
    """For each piece, a table from expert to its slot in the buffer, in a row that is aligned."""
    starts, experts = torch.arange(0, len(bank), size, dtype=torch.int32, device=bank.slot_of.device), len(bank.slot_of)
    tables = starts.new_empty(len(starts), round_up(experts, 4))[:, :experts].copy_(bank.slot_of).sub_(starts[:, None])
    return tables.masked_fill_((tables < 0) | (tables >= size), -1)


def _buffer(arena: Arena, bank: Bank, size: int) -> Bank:
    def like(matrix: Matrix) -> Matrix:
        parts = (arena.take("streaming", (size, *part.shape[1:]), part.dtype) for part in matrix.parts)
        return Matrix(matrix.layout, *parts)

    return Bank(like(bank.gate_up), like(bank.down), bank.slot_of)
