"""Describing the machine at hand. Nothing after the planner asks which GPU it is on."""

from pathlib import Path

import psutil
import torch
import triton

from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Gpu, Machine
from snugllm.spec.options import Options, flag

_OLDEST_CUDA_ARCH = 80

# The folder, then the files of its limit and its usage, then the counter of reclaimable cache: v2 and v1.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def probe(options: Options) -> Machine:
    """The machine, under the caps in `options`."""
    host_memory = min([psutil.virtual_memory().available, *container_headroom(Path("/sys/fs/cgroup"))])
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BadInputError("--device cuda was given, and PyTorch finds no GPU. Check the driver, or use --device cpu.")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    for name in ("gpu_memory", "shared_memory"):
        if not on_gpu and getattr(options, name):
            raise BadInputError(f"{flag(name)} caps a GPU, and the model would run on the CPU. Leave it out.")
    return Machine(_probe_gpu(options) if on_gpu else None, _capped(host_memory, options.host_memory))


def container_headroom(root: Path) -> list[int]:
    """What is left under a container's memory limit, if there is one."""
    headroom = []
    for folder, limit, usage, reclaimable in _CGROUPS:
        try:
            most, used = (int((root / folder / name).read_text()) for name in (limit, usage))
            counters = dict(line.split() for line in (root / folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # not this version of cgroups, or a limit of "max"
            continue
        headroom.append(most - used + int(counters.get(reclaimable, 0)))
    return headroom


def _probe_gpu(options: Options) -> Gpu:
    index = torch.cuda.current_device()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(index)
    name = torch.cuda.get_device_name(index)
    driver = triton.runtime.driver.active
    target, limits = driver.get_current_target(), driver.utils.get_device_properties(index)
    if target.backend == "cuda" and target.arch < _OLDEST_CUDA_ARCH:
        raise BadInputError(
            f"{name} is sm_{target.arch}, and Triton needs sm_{_OLDEST_CUDA_ARCH} or later. Use --device cpu."
        )
    return Gpu(
        name=name,
        arch=f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
        shared_memory=_capped(limits["max_shared_mem"], options.shared_memory),
        multiprocessors=limits["multiprocessor_count"],
        memory=_capped(total, options.gpu_memory),
        free_memory=_capped(free, options.gpu_memory),
    )


def _capped(real: int, cap: int | None) -> int:
    return real if cap is None else min(real, cap)
