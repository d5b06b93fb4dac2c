"""Timing a little work on a GPU, without the host's part."""

import statistics
from collections.abc import Callable

import torch


def microseconds(work: Callable[[], object]) -> float:
    """The median of 25 replays of a graph, each after a read that empties the L2 cache."""
    work()
    graph, filler = torch.cuda.CUDAGraph(), torch.ones(2**27, device="cuda")
    with torch.cuda.graph(graph):
        work()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(25)]
    for start, end in events:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in events)
