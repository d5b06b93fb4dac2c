"""Describing the machine at hand, or another. Nothing after the planner asks which GPU it is on."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from snugllm.engine.startup.presence import uses_gpu
from snugllm.spec.errors import BadInputError, DoesNotFitError
from snugllm.spec.machine import Gpu, Machine
from snugllm.spec.options import Options, flag
from snugllm.system.quotas import own_ram, usable_ram
from snugllm.system.site import ALONE, Site


def probe(options: Options, site: Site = ALONE) -> Machine:
    """The machine, under the caps in `options`. One of several ranks takes its GPU here."""
    on_gpu = uses_gpu(options.device)
    for name in ("gpu_memory", "shared_memory"):
        if not on_gpu and getattr(options, name):
            raise BadInputError(f"{flag(name)} caps a GPU, and the model would run on the CPU. Leave it out.")
    if not on_gpu and options.ranks_per_gpu > 1:
        raise BadInputError("--ranks-per-gpu shares a GPU, and the model would run on the CPU. Leave it out.")
    ram = _capped(usable_ram() + site.local_ranks * own_ram(), options.host_memory)
    if not on_gpu:
        return Machine(None, ram)
    if site.ranks > 1:
        _take_gpu(site.local_rank // options.ranks_per_gpu)
    return Machine(_share(_probe_gpu(options), options), ram, torch.cuda.device_count())


def least(machines: Sequence[Machine]) -> Machine:
    """What every rank has, so that all make one plan from it."""
    kinds = [machine.gpu.arch if machine.gpu else "the CPU" for machine in machines]
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise BadInputError(f"Rank 0 would run on {kinds[0]}, and rank {rank} on {kind}. Ranks need one kind.")
    gpus = [machine.gpu for machine in machines if machine.gpu]
    gpu = gpus[0] if gpus else None
    for size in ("shared_memory", "multiprocessors", "memory", "free_memory"):
        gpu = gpu and replace(gpu, **{size: min(getattr(each, size) for each in gpus)})
    return replace(machines[0], gpu=gpu, host_memory=min(machine.host_memory for machine in machines))


def suppose(gpu: Gpu, options: Options) -> Machine:
    """A machine with another GPU. Sizes in `options` replace the GPU's own, and this machine's RAM."""
    if options.device == "cpu":
        raise BadInputError("--gpu plans for a GPU, and --device cpu for none. Leave one of them out.")
    gpu.require_recent()
    memory, shared_memory = options.gpu_memory or gpu.memory, options.shared_memory or gpu.shared_memory
    gpu = replace(gpu, memory=memory, free_memory=memory, shared_memory=shared_memory)
    ram = options.host_memory or (memory if gpu.unified else usable_ram())
    return Machine(_share(gpu, options), ram)


def _share(gpu: Gpu, options: Options) -> Gpu:
    ways = options.ranks_per_gpu
    return replace(gpu, memory=gpu.memory // ways, free_memory=gpu.free_memory // ways)


def _take_gpu(index: int) -> None:
    if index >= (count := torch.cuda.device_count()):
        raise DoesNotFitError(f"This node has more ranks than its {count} GPUs. Lower torchrun's --nproc-per-node.")
    torch.cuda.set_device(index)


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
