"""Where the time of some work goes: to which kernels on a GPU, and to which operations on the CPU."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.kernels.operation import Operation
from snugllm.llm import LLM

HOST = "host"


def seconds_by_part(llm: LLM, work: Callable[[], object]) -> dict[str, float]:
    """A GPU's profiler slows the host, so there the host's part is left out."""
    if llm.plan.gpu:
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            work()
        events = (event for event in profiler.events() if event.device_type.name == "CUDA")
        return share_out((event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events)
    spans: list[tuple[str, float, float]] = []
    began = time.perf_counter()
    with watching(lambda operation, _, start: spans.append((operation.case, start, time.perf_counter()))):
        work()
    parts = share_out(spans)
    return parts | {HOST: time.perf_counter() - began - sum(parts.values())}


@contextmanager
def watching(after: Callable[[Operation[Any], Any, float], None]) -> Iterator[None]:
    """`after` gets each operation that runs outside a graph, its output and the time of its start."""
    dispatch = Dispatcher.__call__

    def watched(dispatcher: Dispatcher, operation: Operation[Any]) -> Any:
        start = time.perf_counter()
        after(operation, out := dispatch(dispatcher, operation), start)
        return out

    with patch.object(Dispatcher, "__call__", watched):
        yield


def share_out(spans: Iterable[tuple[str, float, float]]) -> dict[str, float]:
    """Totals by name, of (name, start, end). Where kernels overlap, the time goes to the one that ends first."""
    totals: dict[str, float] = defaultdict(float)
    covered = -float("inf")
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        totals[_short(name)] += end - max(start, covered)
        covered = end
    return totals


def _short(name: str) -> str:
    """Without a C++ kernel's namespaces, template and arguments."""
    name = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return name.rpartition("::")[2].removeprefix("void ").strip("_ ")
