"""The plan's workspace is the peak of a step's tensors, and the gaps between them are another line."""

import torch


def watch_workspace():
    """Return a function that gives the peak of the GPU's tensors since this call, beyond those that it found.

    `max_memory_allocated` would count gaps too, since torch leaves up to 1 MiB of a free block with the tensor.
    """
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return lambda: torch.cuda.memory_stats()["requested_bytes.all.peak"] - resident
