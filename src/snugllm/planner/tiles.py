"""The planner gives each launch the best tile that the compiler shows to fit."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from snugllm import fit
from snugllm.kernels.launch import Choices, Launch, Tile
from snugllm.planner.plan import PlannedLaunch, Problem
from snugllm.spec.machine import Gpu
from snugllm.system.console import progress_bar
from snugllm.system.quotas import usable_cores

_MOST_THREADS = 8
_HARMLESS_SPILLS = 256  # bytes a thread. Fewer are mostly addresses, which a loop seldom reads.


def choose_tile(launch: Launch, gpu: Gpu, winner: Tile | None = None) -> PlannedLaunch | Problem:
    """Choose the first tile that fits and keeps to its registers. If all spill, choose the one that spills least."""
    tiles = _offered_tiles(launch, gpu)
    passed_over: list[tuple[Tile, str]] = []
    if winner and "launch_pdl" in tiles[0]:  # Tuning never varies it, so a winner takes the launch's.
        winner = {**winner, "launch_pdl": True}
    if winner and _is_allowed(winner, tiles, launch.choices):
        tiles.insert(0, winner)
    elif winner:
        passed_over.append((winner, "it was tuned for another version of the kernel"))

    tried = _measure_until_good(launch, tiles, gpu)
    fitting = [(tile, footprint) for tile, footprint in tried if footprint.fits]
    if not fitting:
        _, smallest = tried[-1]
        return Problem(
            f"Kernel {launch.name}: its smallest tile {smallest.refusal}.",
            "Raise --shared-memory if you capped it, or use --device cpu.",
        )
    best, needs = min(fitting, key=lambda each: each[1].spills)
    for tile, footprint in tried:
        if tile != best:
            passed_over.append((tile, footprint.refusal or f"spills {footprint.spills:,} bytes a thread"))
    return PlannedLaunch(
        kernel=launch.name,
        size_class=launch.size_label,
        sizes=" ".join(f"{name.lower()}={value}" for name, value in launch.constants.items()),
        tile=best,
        shared_memory=needs.shared_memory,
        spills=needs.spills,
        passed_over=tuple(passed_over),
        tuned=best is winner,
    )


def _offered_tiles(launch: Launch, gpu: Gpu) -> list[Tile]:
    """Return the launch's own tiles, which overlap it with its neighbours where the kernel and the GPU both can."""
    if gpu.overlaps_launches and "launch_pdl" in launch.kernel.arg_names:
        return [{**tile, "launch_pdl": True} for tile in launch.tiles]
    return list(launch.tiles)


def _measure_until_good(launch: Launch, tiles: Sequence[Tile], gpu: Gpu) -> list[tuple[Tile, fit.Footprint]]:
    tried: list[tuple[Tile, fit.Footprint]] = []
    for tile in tiles:
        if any(footprint.fits and _same_registers(tile, other) for other, footprint in tried):
            continue
        footprint = _measure(launch, tile, gpu)
        tried.append((tile, footprint))
        if _is_good(footprint):
            break
    return tried


def good_tiles(launch: Launch, tiles: Sequence[Tile], gpu: Gpu) -> list[Tile]:
    """Return those of the tiles that a plan would take. They are then in Triton's cache."""
    with _compilers() as pool:
        footprints = pool.map(lambda tile: _measure(launch, tile, gpu), tiles)
        return [tile for tile, footprint in zip(tiles, footprints, strict=True) if _is_good(footprint)]


def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()))


def _measure(launch: Launch, tile: Tile, gpu: Gpu) -> fit.Footprint:
    return fit.measure(launch.kernel, (), launch.keywords(tile), gpu)


def _is_good(footprint: fit.Footprint) -> bool:
    return footprint.fits and footprint.spills <= _HARMLESS_SPILLS


def _is_allowed(winner: Tile, tiles: Sequence[Tile], choices: Choices) -> bool:
    """Tell whether tuning could have reached this tile from one of these. Others might compile, and be wrong."""
    return any(
        winner.keys() == tile.keys()
        and all(value == tile[name] or value in choices.get(name, ()) for name, value in winner.items())
        for tile in tiles
    )


def _same_registers(tile: Tile, other: Tile) -> bool:
    """Tell whether two tiles differ only in their stages, which are held in shared memory."""
    return {**tile, "num_stages": 0} == {**other, "num_stages": 0}


def choose_tiles(
    launches: Mapping[str, Launch], gpu: Gpu, winners: Mapping[str, Tile]
) -> tuple[dict[str, PlannedLaunch], list[Problem]]:
    """Choose a tile for each launch. Launches and `winners` are both by `Launch.key`."""
    planned: dict[str, PlannedLaunch] = {}
    problems: list[Problem] = []
    with progress_bar("Checking kernels", len(launches)) as advance, _compilers() as pool:
        choices = pool.map(lambda key: choose_tile(launches[key], gpu, winners.get(key)), launches)
        for key, choice in zip(launches, choices, strict=True):
            if isinstance(choice, PlannedLaunch):
                planned[key] = choice
            elif choice not in problems:
                problems.append(choice)
            advance(1)
    return planned, problems
