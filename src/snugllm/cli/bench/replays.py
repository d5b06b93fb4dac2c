"""This module times a little work on a GPU, without the time that the host takes to launch it."""

import statistics
from collections.abc import Callable

import torch

_REPLAYS = 25
_FILLER_FLOATS = 2**27  # which is more than an L2 cache holds


def microseconds(work: Callable[[], object]) -> float:
    """Capture the work in a CUDA graph, and return the median time of its replays, each with a cold L2 cache."""
    work()
    graph = torch.cuda.CUDAGraph()
    filler = torch.ones(_FILLER_FLOATS, device="cuda")
    with torch.cuda.graph(graph):
        work()

    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPLAYS)]
    for start, end in events:
        filler.sum()  # This pushes everything else out of the cache.
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(float(start.elapsed_time(end)) for start, end in events)
    return 1000 * milliseconds
