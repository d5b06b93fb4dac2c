"""A placement says which rank holds which part of a model, and in which memory. Blocks split themselves by it."""

import math
from dataclasses import dataclass

from snugllm.spec.sizes import ceil_div, fewest_filling

ALIGNMENT = 16
"""Widths are split at multiples of this, so that kernels keep their wide loads."""


@dataclass(frozen=True)
class Cut:
    """A cut is one rank's part of a dimension. It may be empty."""

    whole: int
    own: range
    grain: int = 0  # Every rank's part starts at a multiple of this.

    @classmethod
    def of(cls, size: "int | Cut") -> "Cut":
        """A plain size stands for all of its dimension."""
        return size if isinstance(size, Cut) else cls(size, range(size))

    @classmethod
    def evenly(cls, size: int, index: int, count: int, unit: int = 1) -> "Cut":
        """Return one of `count` parts, in whole units. Any units that are left over go to the first parts."""
        each, extra = divmod(ceil_div(size, unit), count)

        def start_of(part: int) -> int:
            return min(size, unit * (part * each + min(part, extra)))

        return cls(size, own=range(start_of(index), start_of(index + 1)), grain=unit if count > 1 else 0)

    def __len__(self) -> int:
        return len(self.own)

    def __mul__(self, factor: int) -> "Cut":
        own = range(self.own.start * factor, self.own.stop * factor)
        return Cut(self.whole * factor, own, self.grain * factor)

    def within(self, whole: int, start: int) -> "Cut":
        """Return the same part of a longer dimension, in which this one begins at `start`."""
        own = range(start + self.own.start, start + self.own.stop)
        return Cut(whole, own, grain=math.gcd(self.grain, start, self.whole))


@dataclass(frozen=True)
class Offload:
    """Some routed experts are on the GPU, and the others in host memory."""

    gpu_experts: int  # of each layer
    stream_threshold: int  # From this many tokens, a prefill copies experts to the GPU. Below, the CPU runs them.
    stream_buffer: int  # the most bytes in each of the two buffers that they are copied to
    follows_routing: bool = False  # Else the same experts stay on the GPU.
    # Unless this is 0, host memory has all the experts, and the GPU's are a cache of them. Copying one to the GPU then
    # takes this many times as long as computing it on the CPU.
    fetch_cost: float = 0.0

    @property
    def caches_experts(self) -> bool:
        return self.fetch_cost > 0


@dataclass(frozen=True)
class Placement:
    ranks: int = 1
    nodes: int = 1
    block: int = 1  # columns that share a scale or a word, and so stay on one rank
    whole_experts: bool = False  # Else each rank has a slice of every expert.
    offload: Offload | None = None
    ranks_per_gpu: int = 1
    tables_in_ram: bool = False  # whether any large tables are in host memory, from where the GPU reads their rows

    @property
    def shares_gpus(self) -> bool:
        """NCCL refuses ranks that share a GPU, so their collectives go through host memory, and no graph holds them."""
        return self.ranks_per_gpu > 1

    def ranks_on(self, node: int) -> range:
        return Cut.evenly(self.ranks, node, self.nodes).own


@dataclass(frozen=True)
class Shard:
    """A shard is one rank's share of a model."""

    placement: Placement = Placement()
    rank: int = 0

    def cut(self, size: int, unit: int = 1) -> Cut:
        """Return this rank's part of a dimension that is split in whole units."""
        return Cut.evenly(size, self.rank, self.placement.ranks, unit)

    def width(self, size: int) -> Cut:
        """Return this rank's part of a matrix's columns."""
        return self.cut(size, unit=math.lcm(self.placement.block, ALIGNMENT))

    def fewest_heads(self, head_dim: int) -> int:
        """Return the fewest heads that fill whole blocks of an output projection's columns."""
        return fewest_filling(head_dim, self.placement.block)


UNSHARDED = Shard()
