"""A region is host memory of an exact size that a GPU can copy from.

torch's own pinned allocator would round the size up to a power of two.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor


class Region(mmap.mmap):
    """A region is an anonymous mapping, which lasts as long as any tensor over it."""

    _pinned: list[int]  # the address of each piece that the driver has registered

    @classmethod
    def of(cls, size: int) -> Self:
        region = cls(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        region._pinned = []
        with suppress(OSError):  # Huge pages are only faster.
            region.madvise(mmap.MADV_HUGEPAGE)
        return region

    def tensor(self) -> Tensor:
        return torch.frombuffer(self, dtype=torch.uint8)

    def pin(self, starts: Sequence[int] = (0,)) -> bool:
        """Pin the region before it is filled, in pieces that begin at these offsets. Say whether the driver allowed it.

        If it refuses one piece, all are let go. Such a driver has little to give, and a step's inputs need some.
        """
        memory = self.tensor()
        # Touch every page first. The driver would take the pages from one thread, and torch takes them from all.
        memory[:: mmap.PAGESIZE].zero_()
        for start, end in pairwise([*starts, len(self)]):
            address = memory.data_ptr() + start
            error = int(torch.cuda.cudart().cudaHostRegister(address, end - start, 0))
            if error:
                _clear_driver_error()
                self._unpin()
                return False
            self._pinned.append(address)
        return True

    def discard(self) -> None:
        """Give its pages back to the system. Tensors over it stay valid, and read as zeros."""
        self._unpin()
        self.madvise(mmap.MADV_DONTNEED)

    def _unpin(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())

    def __del__(self) -> None:
        with suppress(Exception):  # At exit, the driver may have gone first.
            if self._pinned:
                torch.cuda.synchronize()
                self._unpin()


def _clear_driver_error() -> None:
    """The driver keeps an error for the next launch to report, so give it a launch that does not matter."""
    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")
