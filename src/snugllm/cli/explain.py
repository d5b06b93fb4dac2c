"""`--explain` lists each choice of a backend or a tile, and why the others lost."""

from collections.abc import Iterator

from snugllm.cli.report import wrapped
from snugllm.kernels.launch import Tile
from snugllm.planner.plan import Plan, PlannedLaunch


def explain(plan: Plan) -> str:
    if not plan.kernels_checked:
        return "No backend or tile was chosen, because the kernels were not checked."
    return "\n".join([*_backends(plan), *_tiles(plan)])


def _backends(plan: Plan) -> Iterator[str]:
    yield "Backends"
    for case, choice in plan.backends.items():
        yield wrapped(f"{case}: {choice.name}", "  ", "    ")
        yield from (wrapped(f"not {name}: {reason}", "    ", "  ") for name, reason in choice.passed_over)


def _tiles(plan: Plan) -> Iterator[str]:
    if plan.launches:
        yield "\nTiles, by the tokens in a step. The best one that fits is taken."
    for launch in sorted(plan.launches.values(), key=lambda launch: launch.kernel):
        spills = f", spilling {launch.spills:,} a thread" if launch.spills else ""
        tuned = ", tuned" if launch.tuned else ""
        yield launch_title(launch)
        yield wrapped(f"{tile_text(launch.tile)}: {launch.shared_memory:,} bytes{spills}{tuned}", "    ", "  ")
        yield from (wrapped(f"not {tile_text(tile)}: {reason}", "    ", "  ") for tile, reason in launch.passed_over)


def launch_title(launch: PlannedLaunch) -> str:
    return wrapped(f"{launch.kernel} [{launch.size_class}] {launch.sizes}", "  ", "    ")


def tile_text(tile: Tile) -> str:
    return " ".join(f"{name.lower().removeprefix('block_').removeprefix('num_')}={size}" for name, size in tile.items())
