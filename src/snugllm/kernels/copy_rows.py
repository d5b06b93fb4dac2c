"""One launch copies scattered rows of many tensors between the GPU and pinned RAM, which it reaches over the bus.

The rows are listed on the GPU. So an earlier kernel can choose them, and a CUDA graph can hold the copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.words import widest_word
from snugllm.spec.sizes import ceil_div, round_up

_WIDEST_LOAD = 16  # bytes
_BLOCK = 4096  # words
_PROGRAMS = 64  # They keep the bus full.
_PROGRAMS_IN_BACKGROUND = 2  # Writes that queue for the bus would hold up the reads of other streams.

Side = TypeVar("Side")


class Mirror(NamedTuple):
    """Each tensor on the device has a twin in RAM, whose rows are as large. The two may differ in their rows' number.

    A kernel gets each memory's first tensor, and finds the others through the table.
    """

    on_device: Sequence[Tensor]  # [rows, words]
    in_ram: Sequence[Tensor]
    table: Tensor  # It has each tensor's distance from the first on the device, the same in RAM, and its row's words.

    @staticmethod
    def table_shape(tensors: int) -> tuple[int, int]:
        return 3, round_up(tensors, 2)  # so that each row is aligned

    @classmethod
    def of(cls, on_device: Sequence[Tensor], in_ram: Sequence[Tensor], table: Tensor) -> "Mirror":
        """Fill the `table`, which is int64 and on the device. Every tensor must be aligned."""
        on_device = as_words(on_device)
        in_ram = as_words(in_ram)
        widths = [rows.shape[1] for rows in on_device]
        table[:, : len(widths)].copy_(torch.tensor([_distances(on_device), _distances(in_ram), widths]))
        return cls(on_device, in_ram, table)

    def without_ram(self) -> "Mirror":
        """Return a mirror of the device in itself, for launches that copy nothing where RAM could not be pinned."""
        return Mirror.of(self.on_device, self.on_device, self.table)


def as_words(tensors: Sequence[Tensor]) -> list[Tensor]:
    """View each tensor as [rows, words], in the widest type that suits them all."""
    matrices = [tensor.view(len(tensor), math.prod(tensor.shape[1:])) for tensor in tensors]
    word = widest_word(*(rows.shape[1] * rows.itemsize for rows in matrices), limit=torch.int32)
    return [rows.view(word) for rows in matrices]


def _distances(tensors: Sequence[Tensor]) -> list[int]:
    return [(each.data_ptr() - tensors[0].data_ptr()) // each.itemsize for each in tensors]


@dataclass
class CopyRows(Operation[None]):
    """It copies the same rows of all a mirror's tensors. No row may be a target twice."""

    mirror: Mirror
    moves: Tensor  # int32: how many there are, and then the source row and the target row of each
    to_ram: bool
    in_background: bool = False  # whether it should rather be slow than disturb other kernels

    def output(self) -> None:
        return None

    def reference(self, out: None) -> None:
        count, *rows = self.moves.tolist()
        sources, targets = self._source_and_target(self.mirror.on_device, self.mirror.in_ram)
        for source, target in zip(sources, targets, strict=True):
            for move in range(count):
                target[rows[2 * move + 1]] = source[rows[2 * move]]

    def reference_scratch(self) -> int:
        return 0

    def triton(self, out: None, launcher: Launcher) -> None:
        on_device, in_ram, table = self.mirror
        sources, targets = self._source_and_target(on_device, in_ram)
        source_starts, target_starts = self._source_and_target(table[:1], table[1:2])
        alignment = math.gcd(_WIDEST_LOAD // on_device[0].itemsize, *(rows.shape[1] for rows in on_device))
        programs = _PROGRAMS_IN_BACKGROUND if self.in_background else _PROGRAMS
        tensors = len(on_device)
        launcher(
            Launch(
                _copy_rows,
                grid=lambda _: (ceil_div(programs, tensors), min(programs, tensors)),
                args={
                    "targets": targets[0],
                    "sources": sources[0],
                    "target_starts": target_starts,
                    "source_starts": source_starts,
                    "widths": table[2],
                    "moves": self.moves,
                    "tensors": tensors,
                },
                constants={"ALIGNMENT": alignment},
                tiles=[{"BLOCK": _BLOCK, "num_warps": 4}],
            )
        )

    def _source_and_target(self, on_device: Side, in_ram: Side) -> tuple[Side, Side]:
        return (on_device, in_ram) if self.to_ram else (in_ram, on_device)


@triton.jit(do_not_specialize=["tensors"])
def _copy_rows(
    targets: tl.tensor,
    sources: tl.tensor,
    target_starts: tl.tensor,
    source_starts: tl.tensor,
    widths: tl.tensor,
    moves: tl.tensor,
    tensors: int,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor = tl.program_id(1)
    while tensor < tensors:
        width = tl.multiple_of(tl.load(widths + tensor), ALIGNMENT)
        source = sources + tl.multiple_of(tl.load(source_starts + tensor), ALIGNMENT)
        target = targets + tl.multiple_of(tl.load(target_starts + tensor), ALIGNMENT)
        _copy_blocks(target, source, width, moves, BLOCK)
        tensor += tl.num_programs(1)


@triton.jit
def _copy_blocks(target: tl.tensor, source: tl.tensor, width: tl.tensor, moves: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The programs of one tensor take its rows' blocks in turn."""
    row_blocks = tl.cdiv(width, BLOCK).to(tl.int32)
    blocks = tl.load(moves) * row_blocks
    block = tl.program_id(0)
    while block < blocks:
        move = moves + 1 + 2 * (block // row_blocks)
        column = block % row_blocks * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(source + tl.load(move) * width + column, column < width)
        tl.store(target + tl.load(move + 1) * width + column, words, column < width)
        block += tl.num_programs(0)
