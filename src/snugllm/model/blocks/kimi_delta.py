"""Kimi Delta Attention (KDA) is the delta rule with a decay for each channel of a key. Ranks split its heads."""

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
class KimiDeltaSpec(BlockSpec):
    module: str  # holds the tensors under Moonshot's names
    heads: int
    head_dim: int  # of a key, of a value, and of the latent from which the decays come
    taps: int
    eps: float
    least_log_decay: float | None
    has_low_rank_gate: bool = False  # If so, g_a_proj and g_b_proj take the place of g_proj.

    def split(self, shard: Shard) -> Cut:
        return shard.cut(self.heads, unit=shard.fewest_heads(self.head_dim))

    def build(self, builder: Builder, layer: str) -> "KimiDelta | None":
        if not self.split(builder.shard):
            return None
        return KimiDelta(builder, f"{layer}.{self.module}", self)


class KimiDelta(Block):
    def __init__(self, builder: Builder, name: str, spec: KimiDeltaSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        heads = spec.split(builder.shard)
        channels = heads * spec.head_dim
        self._head_dim = spec.head_dim
        wide, latents = ("qkv", "fg") if spec.has_low_rank_gate else ("qkvg", "f")
        self._wide = Projection(weights, {f"{name}.{each}_proj": channels for each in wide}, hidden)
        # Joined to the wide one, a few betas would leave its rows unaligned.
        narrow: Modules = {**{f"{name}.{each}_a_proj": spec.head_dim for each in latents}, f"{name}.b_proj": heads}
        self._narrow = Projection(weights, narrow, hidden)
        self._from_latents = [
            Projection(weights, {f"{name}.{each}_b_proj": channels}, spec.head_dim) for each in latents
        ]
        self._out = Projection(weights, {f"{name}.o_proj": hidden}, channels)
        delta_weights = DeltaWeights(
            query_taps=weights.taps(f"{name}.q_conv1d.weight", channels, spec.taps),
            key_taps=weights.taps(f"{name}.k_conv1d.weight", channels, spec.taps),
            value_taps=weights.taps(f"{name}.v_conv1d.weight", channels, spec.taps),
            decay_bias=weights.plain([f"{name}.dt_bias"], (channels,), "bias", torch.float32),
            log_rates=weights.padded(f"{name}.A_log", heads, to=spec.head_dim),
            gain=weights.plain([f"{name}.o_norm.weight"], (spec.head_dim,), "norm", torch.float32),
        )
        self._recurrence = Recurrence(
            builder, name, heads, delta_weights, eps=spec.eps, least_log_decay=spec.least_log_decay, sigmoid_gates=True
        )
        self.state_cost = self._recurrence.cost

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        return self._out(batch.run, self._recurrence(batch, self._project(batch, x)))

    def _project(self, batch: Batch, x: Tensor) -> Projected:
        run = batch.run
        *latents, betas = self._narrow.by_module(run, x)
        decays, *low_rank_gates = (
            up(run, each.contiguous()) for up, each in zip(self._from_latents, latents, strict=True)
        )
        wide = (*self._wide.by_module(run, x), *low_rank_gates)
        queries, keys, values, gates = (in_runs(each, self._head_dim) for each in wide)
        return Projected(queries, keys, values, gates, betas=in_runs(betas, 1), decays=in_runs(decays, self._head_dim))
