"""A roofline is the most that a device reads and computes in a second, as a large sum and a large matmul show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.matmul.linear import Linear
from snugllm.spec.sizes import GIB
from snugllm.system.timing import repeated_seconds

_PATIENCE = 0.2  # seconds for each figure
_ROW_FLOATS = 4096


@dataclass(frozen=True)
class Roofline:
    """These two speeds bound the time of any work on a device from below."""

    bandwidth: float  # bytes a second
    arithmetic: float  # FLOP/s, with fp8 counted at half

    @classmethod
    @torch.inference_mode()
    def measure(cls, device: str, dtype: torch.dtype = torch.bfloat16) -> Self:
        if device == "cuda":
            free, _ = torch.cuda.mem_get_info()
            bandwidth = _bandwidth(device, size=min(4 * GIB, free // 2))
            arithmetic = _arithmetic(device, dtype, side=8192)
        else:
            bandwidth = _bandwidth(device, size=GIB)
            # Most CPUs have no 16-bit matmul, and are faster in float32.
            arithmetic = max(_arithmetic(device, each, side=1024) for each in {dtype, torch.float32})
        return cls(bandwidth=bandwidth, arithmetic=arithmetic)

    def __str__(self) -> str:
        return f"reads {self.bandwidth / 1e9:,.0f} GB/s, and computes {self.arithmetic / 1e12:,.2f} TFLOP/s"

    def seconds(self, size: float, flops: float) -> float:
        """Return the least time in which the device could read `size` bytes and do this much arithmetic."""
        return max(size / self.bandwidth, flops / self.arithmetic)


class ReadingTrial:
    """This holds about `size` bytes of a device's memory, and the ways of reading them that are timed."""

    def __init__(self, device: str, size: int) -> None:
        matrix = Matrix.plain(torch.empty(size // (4 * _ROW_FLOATS), _ROW_FLOATS, device=device))
        native.place(matrix)
        data = matrix.values.fill_(1)
        self.size = data.nbytes
        self.readers: list[Callable[[], object]] = [data.sum]
        if device == "cpu" and native.available():  # It prefetches, and so reads faster than PyTorch does.
            gemv = Linear(data[:1], matrix)
            self.readers.append(lambda: gemv.native(gemv.output()))


def _bandwidth(device: str, size: int) -> float:
    """Return the bytes a second of the fastest way to read this many."""
    trial = ReadingTrial(device, size)
    return trial.size / min(least_seconds(read, device) for read in trial.readers)


def _arithmetic(device: str, dtype: torch.dtype, side: int) -> float:
    """Return the FLOP/s of a square matmul. It is random, since zeros take less power and run faster than weights."""
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / least_seconds(lambda: matrix @ matrix.T, device)


def least_seconds(work: Callable[[], object], device: str) -> float:
    """Repeat the work for a while, and return the least time that one call took."""
    calls = 8 if device == "cuda" else 1  # A GPU gets several at once, so that the wait for it counts for little.

    def one_round() -> None:
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()

    one_round()  # This only warms up.
    return min(repeated_seconds(one_round, patience=_PATIENCE, least=2)) / calls
