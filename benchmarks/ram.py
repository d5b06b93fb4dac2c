"""RAM's bandwidth is the floor of every benchmark whose weights the CPU reads."""

import statistics
from collections.abc import Callable

from snugllm.kernels.roofline import ReadingTrial
from snugllm.spec.sizes import GIB
from snugllm.system.timing import seconds


def memory_reader(size: int) -> Callable[[], float]:
    """Return a function that measures RAM's bandwidth: the faster of `torch.sum` and a float32 GEMV on `size` bytes."""
    trial = ReadingTrial("cpu", size)

    def bandwidth() -> float:
        return trial.size / min(statistics.median(seconds(read) for _ in range(3)) for read in trial.readers)

    return bandwidth


def best_bandwidth(probed: float) -> float:
    """Return the better of RAM's own bandwidth and the planner's probe, whose experts may be slow to decode."""
    plain = memory_reader(4 * GIB)()
    print(f"RAM gives {plain / 1e9:.0f} GB/s of plain weights, and {probed / 1e9:.0f} in the planner's probe.")
    return max(plain, probed)
