"""A pass that is replayed keeps views of tensors, whose memory later layers and other passes must be able to reuse."""

import torch
from torch import Tensor


def unowned_view(like: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Return a view of a tensor, or one with its layout in a `buffer`, that does not keep the memory.

    It has a storage object of its own, whose lifetime can be watched.
    """
    memory = (like if buffer is None else buffer).untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), memory.device, memory.nbytes())
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())
