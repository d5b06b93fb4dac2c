"""This module decides which experts deserve the GPU's slots, from the routing that it has seen."""

from typing import NamedTuple

import numpy as np

PERIOD = 16
"""This many steps pass between two looks at the routing."""

_DECAY = 0.8  # of a score, in one period
_SWAP_COST = 4  # in reads of an expert by the CPU: it crosses the bus twice, and that is half as fast as RAM
_CONFIDENCE = 1.0  # A lead must pass the cost by this many of its standard deviations, or chance would move experts.
_MOST_EFFORT = 0.25  # that swaps may take, as a share of the time that the CPU spent on experts in the period


class Swap(NamedTuple):
    """In one layer, one expert enters the GPU, and another leaves it for host memory."""

    layer: int
    enters: int
    leaves: int


class Popularity:
    """This keeps a decaying count of each expert's reads. Every array is [layers, experts].

    `resident` is true for the experts that are on the GPU, and `hosted` for those in host memory.
    """

    def __init__(self, resident: np.ndarray, hosted: np.ndarray) -> None:
        self.resident = resident
        self.hosted = hosted
        self._scores = np.zeros(resident.shape)

    def update(self, uses: np.ndarray) -> list[Swap]:
        """Take how many tokens chose each expert in a period, and return the swaps worth making, best first."""
        reads = np.minimum(uses, PERIOD)  # A step reads an expert once, however many tokens choose it.
        self._scores = _DECAY * self._scores + reads
        affordable = 1 + int(_MOST_EFFORT * reads[self.hosted].sum() / _SWAP_COST)
        swaps = self._best_swaps(most=affordable)
        for swap in swaps:
            self.resident[swap.layer, swap.enters] = True
            self.hosted[swap.layer, swap.enters] = False
            self.resident[swap.layer, swap.leaves] = False
            self.hosted[swap.layer, swap.leaves] = True
        return swaps

    def _best_swaps(self, most: int) -> list[Swap]:
        """Pair each layer's most used expert in host memory with its least used on the GPU, and so on down."""
        # An expert that is not in a memory gets a score that sorts it last there, and makes its pair a loss.
        hosted_scores = np.where(self.hosted, self._scores, -1)
        resident_scores = np.where(self.resident, self._scores, 1e9)
        entering = np.argsort(-hosted_scores, kind="stable")
        leaving = np.argsort(resident_scores, kind="stable")
        entering_scores = np.take_along_axis(hosted_scores, entering, axis=1)
        leaving_scores = np.take_along_axis(resident_scores, leaving, axis=1)

        deviations = np.sqrt(np.abs(entering_scores + leaving_scores))
        gains = entering_scores - leaving_scores - _SWAP_COST - _CONFIDENCE * deviations
        count = min(most, int((gains > 0).sum()))

        swaps = []
        for index in np.argsort(-gains, axis=None, kind="stable")[:count]:
            layer, pair = divmod(int(index), gains.shape[1])
            swaps.append(Swap(layer=layer, enters=int(entering[layer, pair]), leaves=int(leaving[layer, pair])))
        return swaps
