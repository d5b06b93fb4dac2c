"""The most that a device reads and computes in a second, as a large sum and a large matrix product show."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.matmul.linear import Linear
from snugllm.spec.sizes import GIB

_PATIENCE = 0.2  # seconds for each figure
_ROW = 4096


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second
    arithmetic: float  # FLOP/s, with fp8 counted at half

    @classmethod
    @torch.inference_mode()
    def measure(cls, device: str, dtype: torch.dtype = torch.bfloat16) -> "Roofline":
        if device == "cuda":
            size = min(4 * GIB, torch.cuda.mem_get_info()[0] // 2)
            return cls(_bandwidth(device, size), _arithmetic(device, dtype, 8192))
        # Most CPUs have no 16-bit products, and are faster in float32.
        return cls(_bandwidth(device, GIB), max(_arithmetic(device, each, 1024) for each in {dtype, torch.float32}))

    def __str__(self) -> str:
        return f"reads {self.bandwidth / 1e9:,.0f} GB/s, and computes {self.arithmetic / 1e12:,.2f} TFLOP/s"

    def seconds(self, size: float, flops: float) -> float:
        return max(size / self.bandwidth, flops / self.arithmetic)


def _bandwidth(device: str, size: int) -> float:
    data = torch.ones(size // (4 * _ROW), _ROW, device=device)
    readers: list[Callable[[], object]] = [data.sum]
    if device == "cpu" and native.available():  # It prefetches, and so reads faster than PyTorch does.
        product = Linear(data[:1], Matrix.plain(data))
        readers.append(lambda: product.native(product.output()))
    return data.nbytes / min(least_seconds(read, device) for read in readers)


def _arithmetic(device: str, dtype: torch.dtype, side: int) -> float:
    """Zeros would draw less power, and run faster than any weights."""
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / least_seconds(lambda: matrix @ matrix.T, device)


def least_seconds(work: Callable[[], object], device: str) -> float:
    """A GPU gets several calls at once, so that the wait for it counts for little."""
    calls = 8 if device == "cuda" else 1
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _PATIENCE:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / calls
