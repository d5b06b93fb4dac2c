"""Which rank holds which part of a model, and in which memory."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec, MoeSpec
from snugllm.spec.sizes import ceil_div

ALIGNMENT = 16
"""Widths are split at multiples of this, so that kernels keep their wide loads."""

AnyAttention = TypeVar("AnyAttention", bound=AttentionSpec | LatentSpec)


@dataclass(frozen=True)
class Cut:
    """One rank's part of a dimension. It may be empty."""

    whole: int
    own: range
    grain: int = 0  # every rank's part starts at a multiple of this

    @classmethod
    def of(cls, size: "int | Cut") -> "Cut":
        return size if isinstance(size, Cut) else cls(size, range(size))

    @classmethod
    def evenly(cls, size: int, index: int, count: int, unit: int = 1) -> "Cut":
        """Whole units, with any that are left over going to the first ranks."""
        each, extra = divmod(ceil_div(size, unit), count)
        start, stop = (min(size, unit * (i * each + min(i, extra))) for i in (index, index + 1))
        return cls(size, range(start, stop), unit if count > 1 else 0)

    def __len__(self) -> int:
        return len(self.own)

    def __mul__(self, factor: int) -> "Cut":
        return Cut(self.whole * factor, range(self.own.start * factor, self.own.stop * factor), self.grain * factor)


@dataclass(frozen=True)
class Offload:
    """Each routed expert is held once: on the GPU, or else in host memory."""

    gpu_experts: int  # of each layer
    stream_threshold: int  # From this many tokens, a prefill copies experts to the GPU. Below, the CPU runs them.
    stream_buffer: int  # the most bytes in each of the two buffers that they are copied to
    follows_routing: bool = False  # Else the same experts stay on the GPU.


@dataclass(frozen=True)
class Placement:
    ranks: int = 1
    nodes: int = 1
    block: int = 1  # columns that share a scale or a word, and so stay on one rank
    whole_experts: bool = False  # Else each rank has a slice of every expert.
    offload: Offload | None = None
    ranks_per_gpu: int = 1

    @property
    def shares_gpus(self) -> bool:
        """NCCL refuses that, so collectives go through host memory, and no graph can hold them."""
        return self.ranks_per_gpu > 1

    def ranks_on(self, node: int) -> range:
        return Cut.evenly(self.ranks, node, self.nodes).own


class Heads(NamedTuple):
    queries: Cut
    kv: Cut


class ExpertShare(NamedTuple):
    resident: range
    hosted: range
    width: Cut


@dataclass(frozen=True)
class Shard:
    """One rank's share of each part of a model. Norms, routers and latents are whole on every rank."""

    placement: Placement = Placement()
    rank: int = 0

    def width(self, size: int) -> Cut:
        return self._cut(size, math.lcm(self.placement.block, ALIGNMENT))

    def vocabulary(self, size: int) -> Cut:
        return self._cut(size, ALIGNMENT)

    def latent_heads(self, spec: LatentSpec) -> Cut:
        return self._cut(spec.heads, self._fewest_heads(spec.value_dim))

    def heads(self, spec: AttentionSpec) -> Heads:
        """Ranks take whole KV heads with their queries. With more ranks than that, several repeat a KV head."""
        group, unit, ranks = spec.heads // spec.kv_heads, self._fewest_heads(spec.head_dim), self.placement.ranks
        if ranks <= spec.kv_heads or group % unit:
            kv = self._cut(spec.kv_heads, unit // math.gcd(unit, group))
            return Heads(kv * group, kv)
        turn, head = divmod(self.rank, spec.kv_heads)
        members = Cut.evenly(group, turn, len(range(head, ranks, spec.kv_heads)), unit).own
        queries = range(head * group + members.start, head * group + members.stop)
        return Heads(Cut(spec.heads, queries, unit), Cut(spec.kv_heads, range(head, head + bool(members)), 1))

    def attention(self, spec: AnyAttention) -> AnyAttention:
        """With this rank's heads."""
        if isinstance(spec, LatentSpec):
            return replace(spec, heads=len(self.latent_heads(spec)))
        heads, kv_heads = self.heads(spec)
        return replace(spec, heads=len(heads), kv_heads=len(kv_heads))

    def experts(self, spec: MoeSpec) -> ExpertShare:
        offload = self.placement.offload
        resident = offload.gpu_experts if offload else spec.experts
        if self.placement.whole_experts:
            own, resident, width = self._cut(spec.experts).own, len(self._cut(resident)), Cut.of(spec.width)
        else:
            width = self.width(spec.width)
            own = range(spec.experts if width else 0)
        return ExpertShare(own[:resident], own[resident:], width)

    def kind(self, model: ModelSpec) -> Hashable:
        """Ranks of one kind hold tensors of the same sizes."""
        sizes: list[Cut | range] = [self.vocabulary(model.vocab_size)]
        biased = False  # in a projection whose columns are split, where only the first rank has the bias
        for layer in dict.fromkeys(model.layers):
            attention, mlp = layer.attention, layer.mlp
            sizes += [self.latent_heads(attention)] if isinstance(attention, LatentSpec) else self.heads(attention)
            sizes += self.experts(mlp) if isinstance(mlp, MoeSpec) else ()
            biased |= attention.bias if isinstance(attention, LatentSpec) else attention.out_bias
            if dense := mlp.shared if isinstance(mlp, MoeSpec) else mlp:
                sizes.append(self.width(dense.width))
                biased |= dense.bias
        return biased and self.rank == 0, *map(len, sizes)

    def _cut(self, size: int, unit: int = 1) -> Cut:
        return Cut.evenly(size, self.rank, self.placement.ranks, unit)

    def _fewest_heads(self, head_dim: int) -> int:
        """That fill whole blocks of the output projection's columns."""
        return self.placement.block // math.gcd(self.placement.block, head_dim)


UNSHARDED = Shard()
