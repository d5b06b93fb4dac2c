"""A profile says where the time of some work goes: to which kernels on a GPU, and to which operations on the CPU."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch.profiler import ProfilerActivity, profile

from snugllm.llm import LLM

HOST = "host"


def seconds_by_part(llm: LLM, work: Callable[[], object]) -> dict[str, float]:
    """A GPU's profiler slows the host, so there the host's part is left out."""
    return _by_kernel(work) if llm.plan.gpu else _by_operation(llm, work)


def _by_kernel(work: Callable[[], object]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    return share_out((event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events)


def _by_operation(llm: LLM, work: Callable[[], object]) -> dict[str, float]:
    intervals: list[tuple[str, float, float]] = []
    began = time.perf_counter()
    with llm.engine.runner.watching(lambda op, _, start: intervals.append((op.case, start, time.perf_counter()))):
        work()
    parts = share_out(intervals)
    return parts | {HOST: time.perf_counter() - began - sum(parts.values())}


def share_out(intervals: Iterable[tuple[str, float, float]]) -> dict[str, float]:
    """Add up (name, start, end) by name. Where kernels overlap, the time goes to the one that ends first."""
    totals: dict[str, float] = defaultdict(float)
    covered = -math.inf
    for name, start, end in sorted(intervals, key=lambda interval: interval[2]):
        totals[_short(name)] += end - max(start, covered)
        covered = end
    return totals


def _short(name: str) -> str:
    """Strip a C++ kernel's name of its namespaces, template and arguments."""
    name = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return name.rpartition("::")[2].removeprefix("void ").strip("_ ")
