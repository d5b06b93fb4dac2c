"""An indexer chooses the keys that each token attends to. It has small keys of its own, and is whole on every rank.

The reference models also scale its scores by constants, which changes no choice.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.attention.turn import Turning
from snugllm.kernels.compression.pool import PoolGroups
from snugllm.kernels.indexer.keys import CacheIndexKeys
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.blocks.recent import Recent
from snugllm.model.blocks.rotary import NoRope, RopeSpec
from snugllm.model.blocks.selection import Selection
from snugllm.model.builder import Builder
from snugllm.model.projection import Projection


@dataclass(frozen=True)
class IndexerSpec:
    module: str  # within its attention's, with wq_b, weights_proj and the tensors of its keys
    heads: int
    head_dim: int
    rope: RopeSpec | NoRope
    interleaved: bool  # whether a rotary pair is two neighbours
    eps: float
    layer_norm: bool = True  # Else the keys' norm is an RMSNorm.


class Indexer(ABC):
    """This is DeepSeek's lightning indexer, but for its keys. A token gives each of its heads a weight."""

    def __init__(
        self, builder: Builder, attention: str, spec: IndexerSpec, query_width: int, selection: Selection
    ) -> None:
        self._name = f"{attention}.{spec.module}"
        self._spec = spec
        self._selection = selection
        self._queries = Projection(builder.weights, {f"{self._name}.wq_b": spec.heads * spec.head_dim}, query_width)
        self._head_weights = builder.weights.scorer(
            [f"{self._name}.weights_proj.weight"], spec.heads, builder.model.hidden_size, "router"
        )
        self.cache = selection.store_keys(builder, self._name, spec.head_dim)
        self.key_cost = selection.scoring_cost(self.cache, spec.heads)

    def __call__(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> None:
        into = x.new_empty(len(x), self._spec.heads, dtype=torch.float32)
        weights = batch.run(Linear(x, self._head_weights, into=into))
        self._selection.choose(batch, self.cache, self.cache_keys(batch, x, query_inputs), weights)

    @abstractmethod
    def cache_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Tensor:
        """Write the step's keys to the cache, and return its queries."""

    def _project_queries(self, batch: Batch, query_inputs: Tensor) -> Tensor:
        return self._queries(batch.run, query_inputs).view(len(query_inputs), self._spec.heads, -1)


class TokenIndexer(Indexer):
    """Each token has a key."""

    def __init__(
        self, builder: Builder, attention: str, spec: IndexerSpec, query_width: int, selection: Selection
    ) -> None:
        super().__init__(builder, attention, spec, query_width, selection)
        weights = builder.weights
        name = self._name
        self._keys = Projection(weights, {f"{name}.wk": spec.head_dim}, builder.model.hidden_size)
        self._norm_weight = weights.plain([f"{name}.k_norm.weight"], (spec.head_dim,), "norm", torch.float32)
        self._norm_bias = None
        if spec.layer_norm:
            self._norm_bias = weights.plain([f"{name}.k_norm.bias"], (spec.head_dim,), "bias", torch.float32)
        self._rotations = spec.rope.table(builder)

    def cache_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Tensor:
        return batch.run(
            CacheIndexKeys(
                queries=self._project_queries(batch, query_inputs),
                keys=self._keys(batch.run, x),
                cache=self.cache,
                rotations=self._rotations,
                positions=batch.inputs.positions,
                locations=batch.inputs.locations,
                norm_weight=self._norm_weight,
                norm_bias=self._norm_bias,
                eps=self._spec.eps,
                interleaved=self._spec.interleaved,
            )
        )


class PooledIndexer(TokenIndexer):
    """A group's key is a gated mean of those that its tokens would have. It has no rotary positions."""

    def __init__(
        self, builder: Builder, attention: str, spec: IndexerSpec, query_width: int, selection: Selection
    ) -> None:
        super().__init__(builder, attention, spec, query_width, selection)
        weights = builder.weights
        name = f"{self._name}.index_kpool_compress"
        ratio = selection.reach.ratio
        self._gates = weights.scorer([f"{name}_gate"], spec.head_dim, builder.model.hidden_size, "matrix")
        self._position_bias = weights.plain([f"{name}_ape"], (ratio, spec.head_dim), "bias", torch.float32)
        self._recent = Recent(builder, name, reach=ratio, width=2 * spec.head_dim, dtype=weights.dtype)

    def cache_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Tensor:
        run = batch.run
        with self._recent.including(batch, torch.cat([self._keys(run, x), run(Linear(x, self._gates))], dim=1)) as rows:
            run(
                PoolGroups(
                    rows=rows,
                    first_column=0,
                    ratio=self._selection.reach.ratio,
                    turning=Turning(),
                    locations=batch.inputs.locations,
                    into=self.cache.flatten(0, 1),
                    position_bias=self._position_bias,
                    row_norm_weight=self._norm_weight,
                    row_norm_bias=self._norm_bias,
                    row_norm_eps=self._spec.eps,
                )
            )
        return self._project_queries(batch, query_inputs)
