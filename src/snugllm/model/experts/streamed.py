"""In a step with many tokens, the experts that live in host memory are streamed through the GPU, and run there."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena
from snugllm.spec.sizes import ALIGNED_WORDS, KIB, round_up

_BUFFERS = 2
_ALIGNMENT = 256
_WORTH_SKIPPING = 256 * KIB  # of one tensor. Less crosses the bus in the time that it takes to start another copy.


class _Turn(NamedTuple):
    """In one turn, some of a bank's slots are copied into a buffer on the GPU, and their experts run from there."""

    bank: Bank
    slots: range
    buffer: Bank


class Streamer:
    """All the banks go through two buffers, a turn at a time. One buffer is filled while the other is in use."""

    def __init__(self, arena: Arena, banks: Sequence[Bank], buffer_bytes: int) -> None:
        self.cached: Mapping[Bank, Collection[int]] = {}  # slots whose experts the GPU has, and that need no copy
        self._schedule: list[_Turn] = []
        self._turns: dict[Bank, range] = {}  # each bank's places in `_schedule`
        slot_counts = [min(len(bank), max(1, buffer_bytes // bank.expert_bytes)) for bank in banks]
        size = max(sum(_part_bytes(bank, count)) for bank, count in zip(banks, slot_counts, strict=True))
        memories = [arena.take("streaming", (size,), torch.uint8) for _ in range(_BUFFERS)]
        for bank, buffer_slots in zip(banks, slot_counts, strict=True):
            buffers = [_buffer_over(memory, bank, buffer_slots) for memory in memories]
            first_turn = len(self._schedule)
            for start in range(0, len(bank), buffer_slots):
                slots = range(start, min(start + buffer_slots, len(bank)))
                buffer = buffers[len(self._schedule) % _BUFFERS]
                self._schedule.append(_Turn(bank=bank, slots=slots, buffer=buffer))
            self._turns[bank] = range(first_turn, len(self._schedule))

        self._device = arena.module
        self._copy_stream = self._device.Stream()
        self._filled = [self._device.Event() for _ in range(_BUFFERS)]

    def buffer_for(self, bank: Bank) -> Bank:
        """Return a buffer in a bank's format. It is free in any step that streams nothing."""
        return self._schedule[self._turns[bank].start].buffer

    def begin(self) -> None:
        """Start filling both buffers, at the beginning of a step."""
        for index in range(_BUFFERS):
            self._fetch(index)

    def add(self, run: Run, bank: Bank, x: Tensor, routing: Routing, total: Tensor) -> None:
        """Add a bank's part of the result to `total`, which is float32. Banks come in their order, after `begin`."""
        turns = self._turns[bank]
        tables = _slot_tables(bank, buffer_slots=len(self._schedule[turns.start].buffer))
        for index in turns:
            on_gpu = replace(self._schedule[index].buffer, slot_of=tables[index - turns.start])
            self._filled[index % _BUFFERS].wait()
            on_gpu(run, x, routing, total, into=total)
            self._fetch(index + _BUFFERS)

    def _fetch(self, index: int) -> None:
        """Queue the copies of one turn, if there is such a turn."""
        if index >= len(self._schedule):
            return
        bank, slots, buffer = self._schedule[index]
        self._copy_stream.wait_stream(self._device.current_stream())  # for the buffer's last user
        needed = list(_runs(slots, without=self.cached.get(bank, ())))
        with self._device.stream(self._copy_stream):
            for target, source in zip(buffer.tensors, bank.tensors, strict=True):
                for run in needed if source[0].nbytes >= _WORTH_SKIPPING else [slots]:
                    places = slice(run.start - slots.start, run.stop - slots.start)
                    target[places].copy_(source[run.start : run.stop], non_blocking=True)
            self._filled[index % _BUFFERS].record()


def _runs(slots: range, without: Collection[int]) -> Iterator[range]:
    """Yield the longest ranges of slots that leave those out."""
    for is_left_out, members in groupby(slots, key=without.__contains__):
        if not is_left_out:
            run = list(members)
            yield range(run[0], run[-1] + 1)


def _slot_tables(bank: Bank, buffer_slots: int) -> Tensor:
    """Return a row for each of a bank's turns, which gives each expert's slot in the buffer, or -1 if it has none."""
    experts = len(bank.slot_of)
    first_slots = torch.arange(0, len(bank), buffer_slots, dtype=torch.int32, device=bank.slot_of.device)
    aligned_rows = first_slots.new_empty(len(first_slots), round_up(experts, ALIGNED_WORDS))
    tables = aligned_rows[:, :experts]
    tables.copy_(bank.slot_of)
    tables.sub_(first_slots[:, None])
    return tables.masked_fill_((tables < 0) | (tables >= buffer_slots), -1)


def _part_bytes(bank: Bank, slots: int) -> list[int]:
    """Return the room that each of a bank's tensors takes in a buffer of this many experts."""
    return [round_up(slots * tensor[0].nbytes, _ALIGNMENT) for tensor in bank.tensors]


def _buffer_over(memory: Tensor, bank: Bank, slots: int) -> Bank:
    """Return a bank of this many experts in the format of `bank`. Layers of all formats view the same memory."""
    sizes = _part_bytes(bank, slots)
    parts = [
        room[: slots * tensor[0].nbytes].view(tensor.dtype).view(slots, *tensor.shape[1:])
        for room, tensor in zip(memory[: sum(sizes)].split(sizes), bank.tensors, strict=True)
    ]
    return bank.over(parts)
