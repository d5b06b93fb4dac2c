"""Host memory of an exact size that a GPU can copy from. torch's pinned allocator rounds up to a power of two."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor


class Region(mmap.mmap):
    """It lasts as long as any tensor over it."""

    _pinned_at: int | None = None

    @classmethod
    def of(cls, size: int) -> "Region":
        region = cls(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # Huge pages are only faster.
            region.madvise(mmap.MADV_HUGEPAGE)
        return region

    def tensor(self) -> Tensor:
        return torch.frombuffer(self, dtype=torch.uint8)

    def pin(self) -> bool:
        """Before it is filled. The result is whether the driver allowed it."""
        # The driver would take the pages from one thread, and these come from all.
        address = self.tensor()[:: mmap.PAGESIZE].zero_().data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, len(self), 0)) == 0:
            self._pinned_at = address
            return True
        with suppress(RuntimeError):  # The driver keeps the error for the next launch to report.
            torch.zeros(1, device="cuda")
        return False

    def __del__(self) -> None:
        if self._pinned_at is not None:
            with suppress(Exception):  # At exit, the driver may have gone first.
                torch.cuda.synchronize()
                torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
