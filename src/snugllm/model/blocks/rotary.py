"""This specifies rotary positions, and makes the table of angles that blocks share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.model.builder import Builder


@dataclass(frozen=True)
class Yarn:
    """Frequencies that turn more than `fast` times in the original context are kept, and under `slow` stretched."""

    factor: float
    original_positions: int
    fast: float
    slow: float
    truncate: bool  # whether the ramp between them starts and ends at whole frequencies
    magnitude: float  # multiplies the rotary part of queries and keys
    score_gain: float  # multiplies the scores of latent attention

    def stretch(self, rope: "RopeSpec", frequencies: Tensor) -> Tensor:
        """Return how far each frequency is stretched, where 0 is not at all and 1 is by the whole factor."""
        first = self._index_turning(rope, self.fast)
        last = self._index_turning(rope, self.slow)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, rope.width - 1)
        return (torch.arange(len(frequencies)) - first) / (last - first or 0.001)

    def _index_turning(self, rope: "RopeSpec", turns: float) -> float:
        return rope.width / 2 * math.log(self.original_positions / (turns * math.tau), rope.theta)


@dataclass(frozen=True)
class Llama3Scaling:
    """This scales as `Yarn` does, with a ramp that is linear in turns."""

    factor: float
    original_positions: int
    fast: float
    slow: float

    def stretch(self, rope: "RopeSpec", frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_positions / math.tau
        return (self.fast - turns) / (self.fast - self.slow)


@dataclass(frozen=True)
class Divisors:
    """Each frequency is divided by a number of its own. GGUF files hold Llama 3's scaling in this form."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class Proportional:
    """Only the fastest frequencies turn their pairs, and the other pairs stay as they are."""

    angles: int
    factor: float  # divides those frequencies


@dataclass(frozen=True)
class NoRope:
    """Latent attention may keep the channels that would turn, and leave them as they are."""

    width: int
    scaling = None

    def table(self, builder: Builder) -> None:
        """There are no angles to hold."""


@dataclass(frozen=True)
class RopeSpec:
    width: int  # of the part of a head that turns
    theta: float
    scaling: Yarn | Llama3Scaling | Divisors | Proportional | None = None

    @property
    def angles(self) -> int:
        """This is the number of pairs that turn."""
        return self.scaling.angles if isinstance(self.scaling, Proportional) else self.width // 2

    def table(self, builder: Builder) -> Tensor:
        """Return a float32 row for each position, with the cosines and then the sines."""
        return builder.shared(self, lambda: self._make_table(builder))

    def _make_table(self, builder: Builder) -> Tensor:
        """Compute the table in place, so that it needs no memory beyond its own."""
        positions = builder.limits.max_model_len
        table = builder.arena.take("tables", (positions, 2, self.angles), torch.float32)
        table.copy_(self._frequencies())
        table.mul_(torch.arange(positions, device=table.device)[:, None, None])
        table[:, 0].cos_()
        table[:, 1].sin_()
        if isinstance(self.scaling, Yarn):
            table.mul_(self.scaling.magnitude)
        return table.flatten(1)

    def _frequencies(self) -> Tensor:
        """Scaling keeps the fast ones, divides the slow ones by its factor, and blends those between."""
        frequencies: Tensor = 1.0 / self.theta ** (torch.arange(0, self.width, 2).float() / self.width)
        if self.scaling is None:
            return frequencies
        if isinstance(self.scaling, Divisors):
            return frequencies / torch.tensor(self.scaling.values)
        if isinstance(self.scaling, Proportional):
            return frequencies[: self.angles] / self.scaling.factor
        stretch = self.scaling.stretch(self, frequencies).clamp(0, 1)
        return frequencies.lerp(frequencies / self.scaling.factor, stretch)
