"""Which experts deserve the GPU's slots, by the routing seen."""

from typing import NamedTuple

import numpy as np

PERIOD = 16
"""Steps between two looks at the routing."""

_DECAY = 0.8  # a period
_SWAP_COST = 4  # in reads of an expert by the CPU: it crosses the bus twice, and that is half as fast as RAM
_CONFIDENCE = 1.0  # A lead must pass the cost by this many of its standard deviations, or chance would move experts.
_MOST_EFFORT = 0.25  # of the time that the CPU took over experts in the period


class Swap(NamedTuple):
    layer: int
    enters: int
    leaves: int


class Popularity:
    """Every array is [layers, experts]."""

    def __init__(self, resident: np.ndarray, hosted: np.ndarray) -> None:
        self.resident, self.hosted = resident, hosted
        self._scores = np.zeros(resident.shape)

    def update(self, uses: np.ndarray) -> list[Swap]:
        """Take a period's counts of tokens, and give the swaps that are worth making, best first."""
        reads = np.minimum(uses, PERIOD)  # A step reads an expert once, however many tokens choose it.
        self._scores = _DECAY * self._scores + reads
        # The most used in host memory meets the least used on the GPU, the second the second, and so on.
        outside, inside = np.where(self.hosted, self._scores, -1), np.where(self.resident, self._scores, 1e9)
        enters, leaves = np.argsort(-outside, kind="stable"), np.argsort(inside, kind="stable")
        high, low = np.take_along_axis(outside, enters, 1), np.take_along_axis(inside, leaves, 1)
        gains = high - low - _SWAP_COST - _CONFIDENCE * np.sqrt(np.abs(high + low))
        affordable = 1 + int(_MOST_EFFORT * reads[self.hosted].sum() / _SWAP_COST)
        best = np.argsort(-gains, axis=None, kind="stable")[: min(affordable, int((gains > 0).sum()))]
        places = zip(*np.unravel_index(best, gains.shape), strict=True)
        swaps = [Swap(int(layer), int(enters[layer, rank]), int(leaves[layer, rank])) for layer, rank in places]
        for layer, *pair in swaps:
            self.resident[layer, pair], self.hosted[layer, pair] = (True, False), (False, True)
        return swaps
