"""The search walks from a tile to the fastest one near it. Each try costs a compilation, so most are never tried."""

import math
from collections.abc import Callable, Iterator, Sequence

from snugllm.kernels.launch import Choices, Tile

_WORTHWHILE = 0.98  # A move must bring the time under this share of the best so far. A smaller gain may be noise.


def descend(
    start: Tile, choices: Choices, usable: Callable[[list[Tile]], Sequence[Tile]], cost: Callable[[Tile], float]
) -> tuple[Tile, float]:
    """Move to the fastest neighbour until none is faster. Return that tile, and its speed-up over `start`.

    `usable` takes all of a tile's neighbours at once, and returns those that can run. `cost` times one tile.
    """
    start_cost = cost(start)
    best = start
    best_cost = start_cost
    seen = [start]
    while True:
        untried = [tile for tile in _neighbours(best, choices) if tile not in seen]
        seen += untried

        fastest = best
        fastest_cost = math.inf
        for tile in usable(untried):
            tile_cost = cost(tile)
            if tile_cost < fastest_cost:
                fastest = tile
                fastest_cost = tile_cost

        if fastest_cost >= _WORTHWHILE * best_cost:
            return best, start_cost / best_cost
        best = fastest
        best_cost = fastest_cost


def _neighbours(tile: Tile, choices: Choices) -> Iterator[Tile]:
    """Yield the tiles in which one entry has the next value down, or the next up."""
    for name, values in choices.items():
        lower = [value for value in values if value < tile[name]]
        if lower:
            yield {**tile, name: lower[-1]}
        higher = [value for value in values if value > tile[name]]
        if higher:
            yield {**tile, name: higher[0]}
