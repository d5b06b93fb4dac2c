"""Qwen's Gated DeltaNet is the delta rule with one decay for each value head. Ranks split its key heads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.blocks.delta_rule import DeltaWeights, Projected, Recurrence
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.projection import Projection, in_runs
from snugllm.model.spec import BlockSpec
from snugllm.model.weights.parameters import Modules
from snugllm.spec.placement import Cut, Shard


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    module: str  # holds the input projections, conv1d, dt_bias, A_log, norm and out_proj
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    # Whether in_proj_qkvz and in_proj_ba have all that one key head needs before the next's.
    # Else in_proj_qkv has all queries, all keys and all values, and in_proj_z, in_proj_b and in_proj_a have the rest.
    by_key_head: bool = False
    # In out_proj's columns, the members of this many key heads take turns. GGUF's blocks may hold them so.
    interleaved_key_heads: int = 1
    sigmoid_gates: bool = False  # Else the gates of its results take a SiLU.

    @property
    def members(self) -> int:
        """Each key head serves this many value heads."""
        return self.value_heads // self.key_heads

    def split(self, shard: Shard) -> Cut:
        """Return a rank's key heads."""
        unit = math.lcm(shard.fewest_heads(self.members * self.value_dim), self.interleaved_key_heads)
        return shard.cut(self.key_heads, unit)

    def channels(self, key_heads: Cut) -> tuple[Cut, Cut, Cut]:
        """Return where these heads' queries, keys and values are, among all three side by side."""
        keys = key_heads * self.key_dim
        values = key_heads * (self.members * self.value_dim)
        whole = 2 * keys.whole + values.whole
        return keys.within(whole, 0), keys.within(whole, keys.whole), values.within(whole, 2 * keys.whole)

    def build(self, builder: Builder, layer: str) -> "DeltaNet | None":
        if not self.split(builder.shard):
            return None
        return DeltaNet(builder, f"{layer}.{self.module}", self)


class _InProjection:
    def __init__(self, builder: Builder, name: str, spec: DeltaNetSpec) -> None:
        heads = spec.split(builder.shard)
        values = spec.members * spec.value_dim
        modules: Modules = {
            f"{name}.in_proj_qkv": spec.channels(heads),
            f"{name}.in_proj_z": heads * values,
            f"{name}.in_proj_b": heads * spec.members,
            f"{name}.in_proj_a": heads * spec.members,
        }
        self._projection = Projection(builder.weights, modules, builder.model.hidden_size)
        self._heads = len(heads)
        self._channels = [len(each) for each in spec.channels(heads)]

    def __call__(self, batch: Batch, x: Tensor) -> Projected:
        qkv, *others = self._projection.by_module(batch.run, x)
        parts = [*qkv.split(self._channels, dim=1), *others]
        return Projected(*(in_runs(part, part.shape[1] // self._heads) for part in parts))


class _InProjectionByKeyHead:
    def __init__(self, builder: Builder, name: str, spec: DeltaNetSpec) -> None:
        heads = spec.split(builder.shard)
        values = spec.members * spec.value_dim
        self._widths = [spec.key_dim, spec.key_dim, values, values]
        modules = {f"{name}.in_proj_qkvz": heads * sum(self._widths), f"{name}.in_proj_ba": heads * (2 * spec.members)}
        self._projection = Projection(builder.weights, modules, builder.model.hidden_size)
        self._heads = len(heads)

    def __call__(self, batch: Batch, x: Tensor) -> Projected:
        qkvz, ba = (in_runs(part, part.shape[1] // self._heads) for part in self._projection.by_module(batch.run, x))
        return Projected(*qkvz.split(self._widths, dim=2), *ba.chunk(2, dim=2))


class DeltaNet(Block):
    def __init__(self, builder: Builder, name: str, spec: DeltaNetSpec) -> None:
        weights = builder.weights
        key_heads = spec.split(builder.shard)
        heads = key_heads * spec.members
        self._in = (_InProjectionByKeyHead if spec.by_key_head else _InProjection)(builder, name, spec)
        self._out = Projection(weights, {f"{name}.out_proj": builder.model.hidden_size}, heads * spec.value_dim)
        query_taps, key_taps, value_taps = (
            weights.taps(f"{name}.conv1d.weight", channels, spec.taps) for channels in spec.channels(key_heads)
        )
        delta_weights = DeltaWeights(
            query_taps=query_taps,
            key_taps=key_taps,
            value_taps=value_taps,
            decay_bias=weights.plain([f"{name}.dt_bias"], (heads,), "bias", torch.float32),
            log_rates=weights.plain([f"{name}.A_log"], (heads,), "bias", torch.float32),
            gain=weights.plain([f"{name}.norm.weight"], (spec.value_dim,), "norm", torch.float32),
        )
        self._recurrence = Recurrence(
            builder,
            name,
            key_heads,
            delta_weights,
            eps=spec.eps,
            interleaved=spec.interleaved_key_heads,
            sigmoid_gates=spec.sigmoid_gates,
        )
        self.state_cost = self._recurrence.cost

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        return self._out(batch.run, self._recurrence(batch, self._in(batch, x)))
