"""An indexer chooses the keys that each token attends to. It has small keys of its own, and is whole on every rank."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugllm.kernels.indexer.keys import CacheIndexKeys
from snugllm.kernels.indexer.scores import ROW_ALIGNMENT, IndexScores
from snugllm.kernels.indexer.top_k import ChooseKeys
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.blocks.projection import Projection
from snugllm.model.blocks.rotary import NoRope, RopeSpec
from snugllm.model.builder import Builder
from snugllm.model.parts import KeyCost
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import round_up
from snugllm.spec.step import PAGE_SIZE, StepShape

MOST_SCORES = 2**25
"""Tokens are scored in runs that have at most this many keys in all, or else one at a time."""


@dataclass(frozen=True)
class IndexerSpec:
    module: str  # within its attention's, with wq_b, wk, k_norm and weights_proj
    heads: int
    head_dim: int
    rope: RopeSpec | NoRope
    interleaved: bool  # whether a rotary pair is two neighbours
    eps: float
    layer_norm: bool = True  # Else the keys' norm is an RMSNorm.


class Indexer:
    """It leaves its choice in `chosen`, which has a row for each token of a step.

    The reference models also scale the scores by constants, which changes no choice.
    """

    def __init__(self, builder: Builder, attention: str, spec: IndexerSpec, query_width: int, chosen: Tensor) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        name = f"{attention}.{spec.module}"
        self._spec = spec
        self._chosen = chosen
        self._queries = Projection(weights, {f"{name}.wq_b": spec.heads * spec.head_dim}, query_width)
        self._keys = Projection(weights, {f"{name}.wk": spec.head_dim}, hidden)
        self._head_weights = weights.scorer([f"{name}.weights_proj.weight"], spec.heads, hidden, "router")
        self._norm_weight = weights.plain([f"{name}.k_norm.weight"], (spec.head_dim,), "norm", torch.float32)
        self._norm_bias = None
        if spec.layer_norm:
            self._norm_bias = weights.plain([f"{name}.k_norm.bias"], (spec.head_dim,), "bias", torch.float32)
        self._rotations = spec.rope.table(builder)
        store = Store("token", (PAGE_SIZE, spec.head_dim), builder.cache_dtype, heads=Cut.of(1))
        self.cache = builder.store(name, store)
        self.key_cost = KeyCost(bytes=store.row_bytes // PAGE_SIZE, flops=2 * spec.heads * spec.head_dim)

    def __call__(self, batch: Batch, x: Tensor, query_inputs: Tensor, *, needs_host: bool) -> None:
        """With the host, long spans are scored by their true lengths, so that a run holds more of their tokens."""
        into = x.new_empty(len(x), self._spec.heads, dtype=torch.float32)
        weights = batch.run(Linear(x, self._head_weights, into=into))
        queries = self.cache_keys(batch, x, query_inputs)
        if needs_host:
            batch.on_host(partial(self._choose_by_shape, batch), queries, weights)
        else:
            self.choose(batch, queries, weights, range(len(x)), longest=batch.table.max_length, share_keys=False)

    def cache_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Tensor:
        """Write the step's keys to the cache, and return its queries."""
        run = batch.run
        spec = self._spec
        return run(
            CacheIndexKeys(
                queries=self._queries(run, query_inputs).view(len(x), spec.heads, -1),
                keys=self._keys(run, x),
                cache=self.cache,
                rotations=self._rotations,
                positions=batch.inputs.positions,
                locations=batch.inputs.locations,
                norm_weight=self._norm_weight,
                norm_bias=self._norm_bias,
                eps=spec.eps,
                interleaved=spec.interleaved,
            )
        )

    def _choose_by_shape(self, batch: Batch, shape: StepShape, queries: Tensor, weights: Tensor) -> None:
        short = range(shape.short_tokens)
        self.choose(batch, queries, weights, short, longest=batch.table.max_length, share_keys=False)
        if shape.long_spans:
            longest = min(max(map(sum, shape.long_sizes)), batch.table.max_length)
            self.choose(batch, queries, weights, range(len(short), shape.tokens), longest=longest, share_keys=True)

    def choose(
        self, batch: Batch, queries: Tensor, weights: Tensor, tokens: range, *, longest: int, share_keys: bool
    ) -> None:
        """Choose for these tokens, which see at most `longest` keys. Its memory depends on the bucket alone."""
        inputs = batch.inputs
        longest_row = round_up(batch.table.max_length, ROW_ALIGNMENT)
        room = min(batch.bucket.tokens * longest_row, max(MOST_SCORES, longest_row))
        all_scores = weights.new_empty(room)
        candidates = weights.new_empty(room, dtype=torch.int32)
        row_length = round_up(longest, ROW_ALIGNMENT)
        at_once = room // row_length
        for first in tokens[::at_once]:
            rows = min(at_once, tokens.stop - first)
            scores = IndexScores(
                queries=queries,
                weights=weights,
                cache=self.cache,
                lengths=inputs.visible,
                page_starts=inputs.first_pages,
                pages=batch.table.pages,
                first_token=first,
                top_k=self._chosen.shape[1],
                share_keys=share_keys,
                into=all_scores[: rows * row_length].view(rows, row_length),
            )
            batch.run(
                ChooseKeys(
                    scores=batch.run(scores),
                    candidates=candidates,
                    lengths=inputs.visible,
                    page_starts=inputs.first_pages,
                    pages=batch.table.pages,
                    page_size=PAGE_SIZE,
                    first_token=first,
                    into=self._chosen,
                )
            )
