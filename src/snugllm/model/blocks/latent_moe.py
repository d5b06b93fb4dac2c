"""Latent experts work on a projection of the hidden state, which is narrower. Shared experts read the whole of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.norm import AddRmsNorm
from snugllm.model.batch import Batch
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeSpec
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.projection import Projection
from snugllm.model.spec import BlockSpec


@dataclass(frozen=True)
class LatentMoeSpec(BlockSpec):
    """The names are those of modules within a layer."""

    experts: MoeSpec  # with a `latent_size`
    shared: MlpSpec
    down: str
    norm: str  # of the experts' sum
    up: str
    eps: float

    @property
    def moe(self) -> MoeSpec:
        return self.experts

    def build(self, builder: Builder, layer: str) -> "LatentMoe":
        return LatentMoe(builder, layer, self)


class LatentMoe(Block):
    """The norm needs the sum over all ranks. Each rank then projects its own columns of that back."""

    def __init__(self, builder: Builder, layer: str, spec: LatentMoeSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        latent = spec.experts.latent_size
        assert latent, "latent experts must say how wide their inputs are"
        columns = builder.shard.width(latent)
        self._down = Projection(weights, {f"{layer}.{spec.down}": latent}, hidden)
        self._experts = spec.experts.build(builder, layer)
        self._norm = weights.plain([f"{layer}.{spec.norm}.weight"], (latent,), "norm")
        self._eps = spec.eps
        self._columns = columns.own
        self._up = Projection(weights, {f"{layer}.{spec.up}": hidden}, columns) if columns else None
        self._shared = spec.shared.build(builder, layer)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        routed = self._routed(batch, x)
        if self._shared is None:
            return routed
        shared = self._shared(batch, x)
        return shared if routed is None else shared.add_(routed)

    def _routed(self, batch: Batch, x: Tensor) -> Tensor | None:
        run = batch.run
        latent = self._down(run, x)
        part = self._experts(batch, latent, router_input=x)
        total = batch.sum_over_ranks(torch.zeros_like(latent) if part is None else part)
        if self._up is None:
            return None
        normalised = run(AddRmsNorm(x=total, residual=None, weight=self._norm, eps=self._eps))
        return self._up(run, normalised[:, self._columns.start : self._columns.stop].contiguous())
