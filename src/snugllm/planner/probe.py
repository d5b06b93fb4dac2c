"""Describing the machine at hand, or another. Nothing after the planner asks which GPU it is on."""

from dataclasses import replace

import torch
import triton

from snugllm.quotas import own_ram, usable_ram
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Gpu, Machine
from snugllm.spec.options import Options, flag

_UNIFIED_FREE = 0.8  # of the pool, once the system has booted


def probe(options: Options) -> Machine:
    """The machine, under the caps in `options`."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BadInputError("--device cuda was given, and PyTorch finds no GPU. Check the driver, or use --device cpu.")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    for name in ("gpu_memory", "shared_memory"):
        if not on_gpu and getattr(options, name):
            raise BadInputError(f"{flag(name)} caps a GPU, and the model would run on the CPU. Leave it out.")
    ram = _capped(usable_ram() + own_ram(), options.host_memory)
    return Machine(_probe_gpu(options), ram, torch.cuda.device_count()) if on_gpu else Machine(None, ram)


def suppose(gpu: Gpu, options: Options) -> Machine:
    """A machine with another GPU. Sizes in `options` replace the GPU's own, and this machine's RAM."""
    if options.device == "cpu":
        raise BadInputError("--gpu plans for a GPU, and --device cpu for none. Leave one of them out.")
    gpu.require_recent()
    memory, shared_memory = options.gpu_memory or gpu.memory, options.shared_memory or gpu.shared_memory
    gpu = replace(gpu, memory=memory, free_memory=memory, shared_memory=shared_memory)
    return Machine(gpu, options.host_memory or (int(memory * _UNIFIED_FREE) if gpu.unified else usable_ram()))


def _probe_gpu(options: Options) -> Gpu:
    index = torch.cuda.current_device()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(index)
    name = torch.cuda.get_device_name(index)
    driver = triton.runtime.driver.active
    target, limits = driver.get_current_target(), driver.utils.get_device_properties(index)
    unified = bool(torch.cuda.get_device_properties(index).is_integrated)
    gpu = Gpu(
        name=name,
        arch=f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
        shared_memory=_capped(limits["max_shared_mem"], options.shared_memory),
        multiprocessors=limits["multiprocessor_count"],
        memory=_capped(total, options.gpu_memory),
        free_memory=_capped(total if unified else free, options.gpu_memory),  # There, usable RAM says what is free.
        # Clocks are in kHz and the bus is in bits, with two transfers a cycle.
        bandwidth=2 * 1000 * limits["mem_clock_rate"] * limits["mem_bus_width"] // 8 or None,
        unified=unified,
    )
    gpu.require_recent()
    return gpu


def _capped(real: int, cap: int | None) -> int:
    return real if cap is None else min(real, cap)
