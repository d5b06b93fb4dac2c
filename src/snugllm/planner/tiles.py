"""Giving each launch the best tile that the compiler shows to fit."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from snugllm import fit
from snugllm.console import progress_bar
from snugllm.kernels.launch import Launch
from snugllm.quotas import usable_cores
from snugllm.spec.machine import Gpu
from snugllm.spec.plan import PlannedLaunch, Problem, Tile

_MOST_THREADS = 8
_HARMLESS_SPILLS = 256  # bytes a thread. Fewer are mostly addresses, which a loop seldom reads.


def choose_tile(launch: Launch, gpu: Gpu) -> PlannedLaunch | Problem:
    """The first tile that fits and keeps to its registers. If all spill, the one that spills least."""
    tried: list[tuple[Tile, fit.Footprint]] = []
    overlap = {"launch_pdl": True} if gpu.overlaps_launches and "launch_pdl" in launch.kernel.arg_names else {}
    for tile in ({**each, **overlap} for each in launch.tiles):
        if any(each.fits and _same_registers(tile, other) for other, each in tried):
            continue
        tried.append((tile, footprint := fit.measure(launch.kernel, launch.args, {**launch.constants, **tile}, gpu)))
        if footprint.fits and footprint.spills <= _HARMLESS_SPILLS:
            break
    if not (fitting := [(tile, footprint) for tile, footprint in tried if footprint.fits]):
        return Problem(
            f"Kernel {launch.name}: its smallest tile {tried[-1][1].refusal}.",
            "Raise --shared-memory if you capped it, or use --device cpu.",
        )
    best, footprint = min(fitting, key=lambda each: each[1].spills)
    others = tuple(
        (tile, each.refusal or f"spills {each.spills:,} bytes a thread") for tile, each in tried if tile != best
    )
    sizes = " ".join(f"{name.lower()}={value}" for name, value in launch.constants.items())
    return PlannedLaunch(launch.name, launch.size_label, sizes, best, footprint.shared_memory, footprint.spills, others)


def _same_registers(tile: Tile, other: Tile) -> bool:
    """Stages are held in shared memory."""
    return {**tile, "num_stages": 0} == {**other, "num_stages": 0}


def choose_tiles(launches: Mapping[str, Launch], gpu: Gpu) -> tuple[dict[str, PlannedLaunch], list[Problem]]:
    planned: dict[str, PlannedLaunch] = {}
    problems: list[Problem] = []
    threads = min(_MOST_THREADS, usable_cores())
    with progress_bar("Checking kernels", len(launches)) as advance, ThreadPoolExecutor(threads) as pool:
        choices = pool.map(lambda launch: choose_tile(launch, gpu), launches.values())
        for key, choice in zip(launches, choices, strict=True):
            if isinstance(choice, PlannedLaunch):
                planned[key] = choice
            elif choice not in problems:
                problems.append(choice)
            advance(1)
    return planned, problems
