"""Describing the machine at hand, or another. Nothing after the planner asks which GPU it is on."""

from dataclasses import replace
from pathlib import Path

import psutil
import torch
import triton

from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Gpu, Machine
from snugllm.spec.options import Options, flag

# The folder, then the files of its limit and its usage, then the counter of reclaimable cache: v2 and v1.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def probe(options: Options) -> Machine:
    """The machine, under the caps in `options`."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BadInputError("--device cuda was given, and PyTorch finds no GPU. Check the driver, or use --device cpu.")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    for name in ("gpu_memory", "shared_memory"):
        if not on_gpu and getattr(options, name):
            raise BadInputError(f"{flag(name)} caps a GPU, and the model would run on the CPU. Leave it out.")
    return Machine(_probe_gpu(options) if on_gpu else None, _capped(_usable_ram(), options.host_memory))


def suppose(gpu: Gpu, options: Options) -> Machine:
    """A machine with another GPU. Sizes in `options` replace the GPU's own, and this machine's RAM."""
    if options.device == "cpu":
        raise BadInputError("--gpu plans for a GPU, and --device cpu for none. Leave one of them out.")
    gpu.require_recent()
    memory, shared_memory = options.gpu_memory or gpu.memory, options.shared_memory or gpu.shared_memory
    gpu = replace(gpu, memory=memory, free_memory=memory, shared_memory=shared_memory)
    return Machine(gpu, options.host_memory or (memory if gpu.unified else _usable_ram()))


def _usable_ram() -> int:
    return min([int(psutil.virtual_memory().available), *container_headroom(Path("/sys/fs/cgroup"))])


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
    gpu = Gpu(
        name=name,
        arch=f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
        shared_memory=_capped(limits["max_shared_mem"], options.shared_memory),
        multiprocessors=limits["multiprocessor_count"],
        memory=_capped(total, options.gpu_memory),
        free_memory=_capped(free, options.gpu_memory),
        # Clocks are in kHz and the bus is in bits, with two transfers a cycle.
        bandwidth=2 * 1000 * limits["mem_clock_rate"] * limits["mem_bus_width"] // 8 or None,
        unified=bool(torch.cuda.get_device_properties(index).is_integrated),
    )
    gpu.require_recent()
    return gpu


def _capped(real: int, cap: int | None) -> int:
    return real if cap is None else min(real, cap)
