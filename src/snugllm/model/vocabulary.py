"""The vocabulary turns tokens into hidden states, and those back into logits. Each rank has a run of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.embedding import Embed
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.soft_cap import SoftCap
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.spec.placement import ALIGNMENT, Cut


@dataclass(frozen=True)
class Embedding:
    table: Matrix
    rows: Cut
    dtype: torch.dtype
    in_host: bool = False  # If so, a kernel reads the table over the bus.

    @classmethod
    def of(cls, builder: Builder, names: Sequence[str]) -> Self:
        rows = builder.shard.cut(builder.model.vocab_size, unit=ALIGNMENT)
        weights = builder.weights
        return cls(weights.scorer(names, rows, builder.model.hidden_size, "embedding"), rows, weights.dtype)

    def __call__(self, batch: Batch, tokens: Tensor) -> Tensor:
        own = self.rows.own
        if len(own) == self.rows.whole:
            return self._look_up(batch, tokens)
        rows = tokens - own.start
        nearest = rows.clamp(0, len(own) - 1)
        is_elsewhere = rows != nearest
        return batch.sum_over_ranks(self._look_up(batch, nearest).masked_fill_(is_elsewhere[:, None], 0))

    def _look_up(self, batch: Batch, rows: Tensor) -> Tensor:
        if self.table.layout.codec.needs_decoding or self.in_host:
            return batch.run(Embed(rows, self.table, self.dtype))
        return self.table.values.index_select(0, rows)


class LmHead(NamedTuple):
    matrix: Matrix
    rows: Cut
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, builder: Builder, name: str, size: int) -> Self:
        rows = builder.shard.cut(size, unit=ALIGNMENT)
        return cls(builder.weights.scorer([name], rows, builder.model.hidden_size, "head"), rows)

    def __call__(self, batch: Batch, hidden: Tensor, into: Tensor) -> None:
        """Write the logits."""
        own = self.rows.own
        if len(own) < self.rows.whole:  # A sum, unlike a gather, takes parts of unequal sizes.
            part = batch.run(Linear(hidden, self.matrix, into=into.new_empty(len(into), len(own))))
            into.zero_()[:, own.start : own.stop] = part
            batch.sum_over_ranks(into)
        else:
            batch.run(Linear(hidden, self.matrix, into=into))
        if self.scale != 1:
            into.mul_(self.scale)
        if self.cap:
            batch.run(SoftCap(into, self.cap))


class Vocabulary(NamedTuple):
    embedding: Embedding
    head: LmHead

    @classmethod
    def of(cls, builder: Builder) -> Self:
        model = builder.model
        if model.tied_embeddings:
            embedding = Embedding.of(builder, [model.embedding, model.head])
            head = LmHead(embedding.table, embedding.rows)
        else:
            embedding = Embedding.of(builder, [model.embedding])
            head = LmHead.of(builder, model.head, model.vocab_size)
        return cls(embedding, head._replace(scale=model.logit_scale, cap=model.logit_cap))
