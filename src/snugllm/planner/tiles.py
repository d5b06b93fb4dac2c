"""Giving each launch the best tile that the compiler shows to fit."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from snugllm import fit
from snugllm.kernels.launch import Choices, Launch, Tile
from snugllm.planner.plan import PlannedLaunch, Problem
from snugllm.planner.winners import load_winners
from snugllm.spec.machine import Gpu
from snugllm.system.console import progress_bar
from snugllm.system.quotas import usable_cores

_MOST_THREADS = 8
_HARMLESS_SPILLS = 256  # bytes a thread. Fewer are mostly addresses, which a loop seldom reads.


def choose_tile(launch: Launch, gpu: Gpu, winner: Tile | None = None) -> PlannedLaunch | Problem:
    """The first tile that fits and keeps to its registers. If all spill, the one that spills least."""
    overlap = {"launch_pdl": True} if gpu.overlaps_launches and "launch_pdl" in launch.kernel.arg_names else {}
    tiles: list[Tile] = [{**each, **overlap} for each in launch.tiles]
    stale: list[tuple[Tile, str]] = []
    if winner and _is_allowed(winner, tiles, launch.choices):
        tiles.insert(0, winner)
    elif winner:
        stale.append((winner, "it was tuned for another version of the kernel"))
    tried: list[tuple[Tile, fit.Footprint]] = []
    for tile in tiles:
        if any(each.fits and _same_registers(tile, other) for other, each in tried):
            continue
        tried.append((tile, footprint := _measure(launch, tile, gpu)))
        if _is_good(footprint):
            break
    if not (fitting := [(tile, footprint) for tile, footprint in tried if footprint.fits]):
        return Problem(
            f"Kernel {launch.name}: its smallest tile {tried[-1][1].refusal}.",
            "Raise --shared-memory if you capped it, or use --device cpu.",
        )
    best, footprint = min(fitting, key=lambda each: each[1].spills)
    others = [(tile, each.refusal or f"spills {each.spills:,} bytes a thread") for tile, each in tried if tile != best]
    sizes = " ".join(f"{name.lower()}={value}" for name, value in launch.constants.items())
    needs = (footprint.shared_memory, footprint.spills)
    return PlannedLaunch(launch.name, launch.size_label, sizes, best, *needs, (*stale, *others), tuned=best is winner)


def good_tiles(launch: Launch, tiles: Sequence[Tile], gpu: Gpu) -> list[Tile]:
    """Those that a plan would take, which are then in Triton's cache."""
    with _compilers() as pool:
        footprints = pool.map(lambda tile: _measure(launch, tile, gpu), tiles)
        return [tile for tile, footprint in zip(tiles, footprints, strict=True) if _is_good(footprint)]


def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()))


def _measure(launch: Launch, tile: Tile, gpu: Gpu) -> fit.Footprint:
    return fit.measure(launch.kernel, (), {**launch.args, **launch.constants, **tile}, gpu)


def _is_good(footprint: fit.Footprint) -> bool:
    return footprint.fits and footprint.spills <= _HARMLESS_SPILLS


def _is_allowed(winner: Tile, tiles: Sequence[Tile], choices: Choices) -> bool:
    """Other tiles might compile, and give wrong results."""
    return any(
        winner.keys() == tile.keys()
        and all(value == tile[name] or value in choices.get(name, ()) for name, value in winner.items())
        for tile in tiles
    )


def _same_registers(tile: Tile, other: Tile) -> bool:
    """Stages are held in shared memory."""
    return {**tile, "num_stages": 0} == {**other, "num_stages": 0}


def choose_tiles(launches: Mapping[str, Launch], gpu: Gpu) -> tuple[dict[str, PlannedLaunch], list[Problem]]:
    planned: dict[str, PlannedLaunch] = {}
    problems: list[Problem] = []
    winners = load_winners(gpu)
    with progress_bar("Checking kernels", len(launches)) as advance, _compilers() as pool:
        choices = pool.map(lambda key: choose_tile(launches[key], gpu, winners.get(key)), launches)
        for key, choice in zip(launches, choices, strict=True):
            if isinstance(choice, PlannedLaunch):
                planned[key] = choice
            elif choice not in problems:
                problems.append(choice)
            advance(1)
    return planned, problems
