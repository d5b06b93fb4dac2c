"""These functions take a checkpoint out of the system's file cache.

With unified memory, that cache shares the pool with the weights, and the GPU's driver does not reclaim it in time.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.sizes import MIB

_LARGEST_FOLIO = 2 * MIB  # Linux drops a run of cached pages only if the range covers all of it.


def release_piece(piece: StoredTensor) -> None:
    """Release a part of a shard that has been read."""
    for extent in piece.extents():
        start = extent.offset - extent.offset % _LARGEST_FOLIO
        with suppress(OSError), extent.shard.open("rb") as file:  # It is only advice, and reading reports a bad file.
            os.posix_fadvise(file.fileno(), start, extent.offset + extent.size - start, os.POSIX_FADV_DONTNEED)


def release_shards(tensors: Iterable[StoredTensor]) -> None:
    """Release all of the files that hold these tensors."""
    for shard in {extent.shard for tensor in tensors for extent in tensor.extents()}:
        with suppress(OSError), shard.open("rb") as file:
            with suppress(OSError):  # Pages of a fresh download stay until they are written.
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
