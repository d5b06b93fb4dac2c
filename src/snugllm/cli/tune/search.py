"""Walking from a tile to the fastest near it. Each try costs a compilation, so most tiles are never tried."""

import math
from collections.abc import Callable, Iterator, Sequence

from snugllm.kernels.launch import Choices, Tile

_WORTHWHILE = 0.98  # of the time so far. A smaller gain may be noise.


def descend(
    start: Tile, choices: Choices, usable: Callable[[list[Tile]], Sequence[Tile]], cost: Callable[[Tile], float]
) -> tuple[Tile, float]:
    """The tile where no neighbour is faster, and its speed over `start`'s. `usable` sifts all neighbours at once."""
    best, seen = start, [start]
    first = least = cost(start)
    while True:
        fresh = [tile for tile in _neighbours(best, choices) if tile not in seen]
        seen += fresh
        timed = ((cost(tile), tile) for tile in usable(fresh))
        time, tile = min(timed, key=lambda each: each[0], default=(math.inf, best))
        if not time < _WORTHWHILE * least:
            return best, first / least
        least, best = time, tile


def _neighbours(tile: Tile, choices: Choices) -> Iterator[Tile]:
    """One entry goes to the next value down or up."""
    for name, values in choices.items():
        lower, higher = [each for each in values if each < tile[name]], [each for each in values if each > tile[name]]
        yield from ({**tile, name: value} for value in lower[-1:] + higher[:1])
