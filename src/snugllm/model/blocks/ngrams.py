"""An n-gram embedding looks up the last few tokens in a large table, and adds what it finds to every residual stream.

A token reads only a few rows, so the table may be in RAM, from where a kernel fetches them. Ranks split its rows.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.ngrams import AddConvolved, GateValues, HashNgrams
from snugllm.model.batch import Batch
from snugllm.model.blocks.recent import Recent
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec
from snugllm.model.vocabulary import Embedding
from snugllm.spec.formats import WeightFormat
from snugllm.spec.placement import ALIGNMENT, Cut


@dataclass(frozen=True)
class NgramEmbeddingSpec(BlockSpec):
    module: str  # holds ple_embedding, key_proj, value_proj, norm_key, norm_conv and conv1d
    longest: int  # n-gram, which is the dilation of the convolution too
    head_sizes: tuple[int, ...]  # the rows of the table that each hash has
    rows: int  # of the table, with its padding
    head_dim: int
    shards: int  # that a checkpoint may store the table in
    boundary: int  # the token that no n-gram reaches past
    taps: int
    eps: float
    multipliers: tuple[int, ...] | None = None  # of the hash, if the checkpoint has no tensor of them
    stored_as: WeightFormat | None = None  # the table's format, if the config states it

    reads_all_streams = True
    has_large_table = True

    def build(self, builder: Builder, layer: str) -> "Ngrams":
        return Ngrams(builder, f"{layer}.{self.module}", self)


class Ngrams(Block):
    """All ranks add up the rows that they find. The first then computes the whole result."""

    def __init__(self, builder: Builder, name: str, spec: NgramEmbeddingSpec) -> None:
        weights = builder.weights
        self._boundary = spec.boundary
        self._tokens = Recent(builder, f"{name}.tokens", reach=spec.longest, width=1, dtype=torch.int32)
        starts = [0, *accumulate(spec.head_sizes)]
        self._starts = builder.table(len(starts)).copy_(torch.tensor(starts))
        if spec.multipliers:
            self._multipliers = builder.arena.take("tables", (spec.longest,), torch.int64)
            self._multipliers.copy_(torch.tensor(spec.multipliers))
        else:
            self._multipliers = weights.multipliers(f"{name}.ple_embedding.layer_multipliers", spec.longest)
        rows = builder.shard.cut(spec.rows, unit=ALIGNMENT)
        in_host = builder.shard.placement.tables_in_ram
        table = weights.table(
            f"{name}.ple_embedding.ngram_embedding", rows, spec.head_dim, spec.shards, spec.stored_as, in_host=in_host
        )
        self._embedding = Embedding(table, rows, weights.dtype, in_host=in_host)
        self._gated_values = _GatedValues(builder, name, spec) if builder.shard.rank == 0 else None

    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        with self._tokens.including(batch, batch.inputs.tokens[:, None]) as tokens:
            rows = batch.run(HashNgrams(tokens, self._multipliers, self._starts, self._boundary))
        embeddings = self._embedding(batch, rows.flatten()).view(len(x), -1)
        return self._gated_values(batch, x, embeddings) if self._gated_values else None


class _GatedValues:
    def __init__(self, builder: Builder, name: str, spec: NgramEmbeddingSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        width = builder.model.stream.streams * hidden
        self._spec = spec
        self._keys, self._values = (
            weights.matrix({f"{name}.{module}": rows}, len(spec.head_sizes) * spec.head_dim)
            for module, rows in (("key_proj", width), ("value_proj", hidden))
        )
        self._key_weight, self._value_weight = (
            weights.plain([f"{name}.{norm}.weight"], (width,), "norm").view(-1, hidden)
            for norm in ("norm_key", "norm_conv")
        )
        self._taps = weights.taps(f"{name}.conv1d.weight", Cut.of(width), spec.taps)
        reach = (spec.taps - 1) * spec.longest + 1
        self._recent = Recent(builder, f"{name}.values", reach=reach, width=width, dtype=weights.dtype)

    def __call__(self, batch: Batch, x: Tensor, embeddings: Tensor) -> Tensor:
        values = batch.run(
            GateValues(
                queries=x.view(len(x), *self._key_weight.shape),
                keys=batch.run(Linear(embeddings, self._keys, into=torch.empty_like(x, dtype=torch.float32))),
                values=batch.run(Linear(embeddings, self._values)),
                key_weight=self._key_weight,
                value_weight=self._value_weight,
                eps=self._spec.eps,
            )
        )
        with self._recent.including(batch, values.normed) as rows:
            return batch.run(AddConvolved(rows, self._taps, self._spec.longest, into=values.plain))
