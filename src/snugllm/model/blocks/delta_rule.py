"""A block of the delta rule keeps a state for each request, in place of a KV cache. Ranks split its key heads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.recurrent.convolution import Convolution
from snugllm.kernels.recurrent.delta_rule import DeltaRule
from snugllm.kernels.recurrent.spans import SpanTable
from snugllm.model.batch import Batch
from snugllm.model.blocks.projection import Projection
from snugllm.model.builder import Builder
from snugllm.model.parts import Block, StateCost
from snugllm.model.spec import BlockSpec
from snugllm.model.stores import Store
from snugllm.model.weights.parameters import Modules
from snugllm.spec.placement import Cut, Shard


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """This is Qwen's Gated DeltaNet, which has one decay for each value head."""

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


class _Projected(NamedTuple):
    """These are views of [tokens, key heads, all that belongs to one]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    betas: Tensor
    decays: Tensor


def _in_runs(x: Tensor, width: int) -> Tensor:
    """View the last dimension as runs of this width.

    `unflatten` would give a single token another stride, and so a launch of its own.
    """
    return x.unfold(-1, width, width)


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

    def __call__(self, batch: Batch, x: Tensor) -> _Projected:
        qkv, *others = self._projection.by_module(batch.run, x)
        parts = [*qkv.split(self._channels, dim=1), *others]
        return _Projected(*(_in_runs(part, part.shape[1] // self._heads) for part in parts))


class _InProjectionByKeyHead:
    def __init__(self, builder: Builder, name: str, spec: DeltaNetSpec) -> None:
        heads = spec.split(builder.shard)
        values = spec.members * spec.value_dim
        self._widths = [spec.key_dim, spec.key_dim, values, values]
        modules = {f"{name}.in_proj_qkvz": heads * sum(self._widths), f"{name}.in_proj_ba": heads * (2 * spec.members)}
        self._projection = Projection(builder.weights, modules, builder.model.hidden_size)
        self._heads = len(heads)

    def __call__(self, batch: Batch, x: Tensor) -> _Projected:
        qkvz, ba = (_in_runs(part, part.shape[1] // self._heads) for part in self._projection.by_module(batch.run, x))
        return _Projected(*qkvz.split(self._widths, dim=2), *ba.chunk(2, dim=2))


class _Convolver:
    """It holds the taps and the rings of the queries, the keys or the values."""

    def __init__(self, builder: Builder, name: str, taps: Tensor, heads: Cut) -> None:
        self._taps = taps
        self._width = taps.shape[1] // len(heads)
        ring = (len(taps), len(heads), self._width)
        self._rings = builder.store(name, Store("request", ring, builder.weights.dtype, heads))
        self._saved_rings = builder.stores[name].snapshots

    def __call__(self, x: Tensor) -> Convolution:
        return Convolution(_in_runs(x, self._width), self._taps, self._rings, self._saved_rings)


class DeltaNet(Block):
    def __init__(self, builder: Builder, name: str, spec: DeltaNetSpec) -> None:
        weights = builder.weights
        key_heads = spec.split(builder.shard)
        heads = key_heads * spec.members
        self._spec = spec
        self._in = (_InProjectionByKeyHead if spec.by_key_head else _InProjection)(builder, name, spec)
        self._out = Projection(weights, {f"{name}.out_proj": builder.model.hidden_size}, heads * spec.value_dim)

        query_taps, key_taps, value_taps = (
            weights.taps(f"{name}.conv1d.weight", channels, spec.taps) for channels in spec.channels(key_heads)
        )
        self._queries = _Convolver(builder, f"{name}.queries", query_taps, key_heads)
        self._keys = _Convolver(builder, f"{name}.keys", key_taps, key_heads)
        self._values = _Convolver(builder, f"{name}.values", value_taps, heads)

        self._decay_bias = weights.plain([f"{name}.dt_bias"], (heads,), "bias", torch.float32)
        self._log_rates = weights.plain([f"{name}.A_log"], (heads,), "bias", torch.float32)
        self._gain = weights.plain([f"{name}.norm.weight"], (spec.value_dim,), "norm", torch.float32)
        state = Store("request", (len(heads), spec.key_dim * spec.value_dim), torch.float32, heads)
        self._states = builder.store(name, state).unflatten(2, (spec.key_dim, spec.value_dim))
        saved = builder.stores[name].snapshots
        self._saved_states = None if saved is None else saved.unflatten(2, (spec.key_dim, spec.value_dim))
        self.state_cost = StateCost(bytes=2 * state.row_bytes, flops=6 * math.prod(state.shape))

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        return self._out(batch.run, self._read(batch, self._in(batch, x)).flatten(1))

    def _read(self, batch: Batch, projected: _Projected) -> Tensor:
        inputs = batch.inputs
        return batch.run(
            DeltaRule(
                queries=self._queries(projected.queries),
                keys=self._keys(projected.keys),
                values=self._values(projected.values),
                betas=projected.betas.unsqueeze(3),
                decays=projected.decays.unsqueeze(3),
                gates=_in_runs(projected.gates, self._spec.value_dim),
                decay_bias=self._decay_bias,
                log_rates=self._log_rates,
                gain=self._gain,
                eps=self._spec.eps,
                states=self._states,
                saved_states=self._saved_states,
                spans=SpanTable(
                    query_starts=inputs.query_starts,
                    lengths=inputs.lengths,
                    slots=inputs.slots,
                    snapshot_rows=inputs.snapshot_rows,
                    snapshot_lengths=inputs.snapshot_lengths,
                    token_spans=inputs.token_spans,
                    prefill_spans=inputs.prefill_spans,
                ),
                has_prompts=batch.bucket.has_prompts,
                interleaved=self._spec.interleaved_key_heads,
            )
        )
