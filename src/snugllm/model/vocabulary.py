"""The vocabulary turns tokens into hidden states, and those back into logits. Each rank has a run of it."""

from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.spec.placement import ALIGNMENT


class Vocabulary:
    def __init__(self, builder: Builder) -> None:
        model = builder.model
        weights = builder.weights
        rows = builder.shard.cut(model.vocab_size, unit=ALIGNMENT)
        if model.tied_embeddings:
            self.table = weights.plain([model.embedding, model.head], (rows, model.hidden_size), "embedding")
            self.head = Matrix.plain(self.table)
        else:
            self.table = weights.plain([model.embedding], (rows, model.hidden_size), "embedding")
            self.head = weights.scorer([model.head], rows, model.hidden_size, "head")
        self._own = rows.own
        self._is_split = len(rows) < rows.whole
        self._logit_scale = model.logit_scale

    def embed(self, batch: Batch, tokens: Tensor) -> Tensor:
        if not self._is_split:
            return self.table.index_select(0, tokens)
        rows = tokens - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        is_elsewhere = rows != nearest
        return batch.sum_over_ranks(self.table.index_select(0, nearest).masked_fill_(is_elsewhere[:, None], 0))

    def logits(self, batch: Batch, hidden: Tensor, into: Tensor) -> None:
        if self._is_split:  # A sum, unlike a gather, takes parts of unequal sizes.
            own = batch.run(Linear(hidden, self.head, into=into.new_empty(len(into), len(self._own))))
            into.zero_()[:, self._own.start : self._own.stop] = own
            batch.sum_over_ranks(into)
        else:
            batch.run(Linear(hidden, self.head, into=into))
        if self._logit_scale != 1:
            into.mul_(self._logit_scale)
