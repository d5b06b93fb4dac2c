"""The probe describes the machine at hand, or another. Nothing after it asks which GPU it is on."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from snugllm.engine.startup.presence import uses_gpu
from snugllm.kernels import native
from snugllm.model.libraries import flashinfer
from snugllm.planner.winners import load_winners
from snugllm.spec.errors import BadInputError, DoesNotFitError
from snugllm.spec.machine import Gpu, Machine
from snugllm.spec.options import Options, flag
from snugllm.system.quotas import installed_gpus, own_ram, pins_little, usable_cores, usable_ram
from snugllm.system.site import ALONE, Site


def probe(options: Options, site: Site = ALONE) -> Machine:
    """Return this machine, under the caps in `options`. One of several ranks takes its GPU here."""
    on_gpu = uses_gpu(options.device)
    ram = _capped(usable_ram() + site.local_ranks * own_ram(), options.host_memory)
    if not on_gpu:
        _refuse_gpu_options(options)
        return _installed_here(None, ram)
    if site.ranks > 1:
        _take_gpu(site.local_rank // options.ranks_per_gpu)
    machine = _installed_here(_share(_probe_gpu(options), options), ram)
    return replace(
        machine,
        gpus=torch.cuda.device_count(),
        gpus_sharing_ram=1 if options.host_memory else max(1, installed_gpus()),
        pins_memory=not pins_little(),
    )


def suppose(gpu: Gpu | None, options: Options) -> Machine:
    """Return a machine with another GPU, or none. Sizes in `options` replace the GPU's own, and this machine's RAM."""
    if gpu is None:
        if options.device == "cuda":
            raise BadInputError("--gpu none plans for the CPU, and --device cuda for a GPU. Leave one of them out.")
        _refuse_gpu_options(options)
        return replace(_installed_here(None, options.host_memory or usable_ram()), described=True)
    if options.device == "cpu":
        raise BadInputError("--gpu plans for a GPU, and --device cpu for none. Leave one of them out.")
    gpu.require_recent()
    memory = options.gpu_memory or gpu.memory
    gpu = replace(gpu, memory=memory, free_memory=memory, shared_memory=options.shared_memory or gpu.shared_memory)
    ram = options.host_memory or (memory if gpu.unified else usable_ram())
    return replace(_installed_here(_share(gpu, options), ram), described=True)


def least(machines: Sequence[Machine]) -> Machine:
    """Return what every rank has, so that all make one plan from it. Speeds and tuned tiles are rank 0's."""
    kinds = [machine.gpu.arch if machine.gpu else "the CPU" for machine in machines]
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise BadInputError(f"Rank 0 would run on {kinds[0]}, and rank {rank} on {kind}. Ranks need one kind.")
    gpus = [machine.gpu for machine in machines if machine.gpu]
    absent = {name: reason for machine in machines for name, reason in machine.absent_libraries}
    return replace(
        machines[0],
        gpu=_least_gpu(gpus) if gpus else None,
        host_memory=min(machine.host_memory for machine in machines),
        cores=max(machine.cores for machine in machines),  # Each thread needs scratch.
        has_native=all(machine.has_native for machine in machines),
        gpus_sharing_ram=max(machine.gpus_sharing_ram for machine in machines),
        pins_memory=all(machine.pins_memory for machine in machines),
        absent_libraries=tuple(absent.items()),
    )


def _least_gpu(gpus: Sequence[Gpu]) -> Gpu:
    return replace(
        gpus[0],
        shared_memory=min(gpu.shared_memory for gpu in gpus),
        multiprocessors=min(gpu.multiprocessors for gpu in gpus),
        memory=min(gpu.memory for gpu in gpus),
        free_memory=min(gpu.free_memory for gpu in gpus),
    )


def _installed_here(gpu: Gpu | None, ram: int) -> Machine:
    """Return a machine that has this one's cores, packages and tuned tiles."""
    absence = flashinfer.absence()
    return Machine(
        gpu=gpu,
        host_memory=ram,
        cores=usable_cores(),
        has_native=native.available(),
        absent_libraries=((flashinfer.NAME, absence),) if absence else (),
        tuned_tiles=load_winners(gpu) if gpu else {},
    )


def _refuse_gpu_options(options: Options) -> None:
    for name in ("gpu_memory", "shared_memory"):
        if getattr(options, name):
            raise BadInputError(f"{flag(name)} caps a GPU, and the model would run on the CPU. Leave it out.")
    if options.ranks_per_gpu > 1:
        raise BadInputError("--ranks-per-gpu shares a GPU, and the model would run on the CPU. Leave it out.")


def _share(gpu: Gpu, options: Options) -> Gpu:
    """Return one rank's share of a GPU."""
    ways = options.ranks_per_gpu
    return replace(gpu, memory=gpu.memory // ways, free_memory=gpu.free_memory // ways)


def _take_gpu(index: int) -> None:
    count = torch.cuda.device_count()
    if index >= count:
        raise DoesNotFitError(f"This node has more ranks than its {count} GPUs. Lower torchrun's --nproc-per-node.")
    torch.cuda.set_device(index)


def _probe_gpu(options: Options) -> Gpu:
    index = torch.cuda.current_device()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(index)
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(index)
    unified = bool(torch.cuda.get_device_properties(index).is_integrated)
    # Clocks are in kHz and the bus is in bits, with two transfers a cycle.
    bandwidth = 2 * 1000 * properties["mem_clock_rate"] * properties["mem_bus_width"] // 8
    gpu = Gpu(
        name=torch.cuda.get_device_name(index),
        arch=f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
        shared_memory=_capped(properties["max_shared_mem"], options.shared_memory),
        multiprocessors=properties["multiprocessor_count"],
        memory=_capped(total, options.gpu_memory),
        free_memory=_capped(total if unified else free, options.gpu_memory),  # There, usable RAM says what is free.
        bandwidth=bandwidth or None,
        unified=unified,
    )
    gpu.require_recent()
    return gpu


def _capped(real: int, cap: int | None) -> int:
    return real if cap is None else min(real, cap)
