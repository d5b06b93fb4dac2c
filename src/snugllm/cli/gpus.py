"""This writes the catalogue of GPUs as a table for people."""

from collections.abc import Iterable

from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import format_size


def gpu_table(gpus: Iterable[Gpu]) -> str:
    rows = [("Name", "Arch", "Memory", "GB/s", "Shared memory", "fp8")]
    for gpu in gpus:
        bandwidth = f"{(gpu.bandwidth or 0) / 1e9:,.0f}"
        rows.append((gpu.name, gpu.arch, format_size(gpu.memory), bandwidth, f"{gpu.shared_memory:,}", gpu.fp8 or "no"))
    return "\n".join("{:<14}{:<11}{:>10}{:>8}{:>15}  {}".format(*row) for row in rows)
