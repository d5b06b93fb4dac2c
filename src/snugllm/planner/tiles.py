"""Giving each launch the best tile that the compiler shows to fit."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from snugllm import fit
from snugllm.console import progress_bar
from snugllm.kernels.launch import Launch
from snugllm.spec.machine import Gpu
from snugllm.spec.plan import PlannedLaunch, Problem, Tile

_MOST_THREADS = 8


def choose_tile(launch: Launch, gpu: Gpu) -> PlannedLaunch | Problem:
    refused: list[tuple[Tile, str]] = []
    for tile in launch.tiles:
        footprint = fit.measure(launch.kernel, launch.args, {**launch.constants, **tile}, gpu)
        if footprint.refusal is None:
            sizes = " ".join(f"{name.lower()}={value}" for name, value in launch.constants.items())
            return PlannedLaunch(
                launch.name, launch.size_label, sizes, tile, footprint.shared_memory, footprint.spills, tuple(refused)
            )
        refused.append((tile, footprint.refusal))
    return Problem(
        f"Kernel {launch.name}: its smallest tile {refused[-1][1]}.",
        "Raise --shared-memory if you capped it, or use --device cpu.",
    )


def choose_tiles(launches: Mapping[str, Launch], gpu: Gpu) -> tuple[dict[str, PlannedLaunch], list[Problem]]:
    planned: dict[str, PlannedLaunch] = {}
    problems: list[Problem] = []
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with progress_bar("Checking kernels", len(launches)) as advance, ThreadPoolExecutor(threads) as pool:
        choices = pool.map(lambda launch: choose_tile(launch, gpu), launches.values())
        for key, choice in zip(launches, choices, strict=True):
            if isinstance(choice, PlannedLaunch):
                planned[key] = choice
            elif choice not in problems:
                problems.append(choice)
            advance(1)
    return planned, problems
