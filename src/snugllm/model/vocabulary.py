"""The vocabulary turns tokens into hidden states, and those back into logits. Each rank has a run of it."""

from torch import Tensor

from snugllm.kernels.embedding import Embed
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.soft_cap import SoftCap
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.spec.placement import ALIGNMENT


class Vocabulary:
    def __init__(self, builder: Builder) -> None:
        model = builder.model
        weights = builder.weights
        rows = builder.shard.cut(model.vocab_size, unit=ALIGNMENT)
        names = [model.embedding, model.head] if model.tied_embeddings else [model.embedding]
        self.table = weights.scorer(names, rows, model.hidden_size, "embedding")
        self.head = self.table
        if not model.tied_embeddings:
            self.head = weights.scorer([model.head], rows, model.hidden_size, "head")
        self._dtype = weights.dtype
        self._own = rows.own
        self._is_split = len(rows) < rows.whole
        self._logit_scale = model.logit_scale
        self._logit_cap = model.logit_cap

    def embed(self, batch: Batch, tokens: Tensor) -> Tensor:
        if not self._is_split:
            return self._look_up(batch, tokens)
        rows = tokens - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        is_elsewhere = rows != nearest
        return batch.sum_over_ranks(self._look_up(batch, nearest).masked_fill_(is_elsewhere[:, None], 0))

    def _look_up(self, batch: Batch, rows: Tensor) -> Tensor:
        if self.table.layout.codec.needs_decoding:
            return batch.run(Embed(rows, self.table, self._dtype))
        return self.table.values.index_select(0, rows)

    def logits(self, batch: Batch, hidden: Tensor, into: Tensor) -> None:
        if self._is_split:  # A sum, unlike a gather, takes parts of unequal sizes.
            own = batch.run(Linear(hidden, self.head, into=into.new_empty(len(into), len(self._own))))
            into.zero_()[:, self._own.start : self._own.stop] = own
            batch.sum_over_ranks(into)
        else:
            batch.run(Linear(hidden, self.head, into=into))
        if self._logit_scale != 1:
            into.mul_(self._logit_scale)
        if self._logit_cap:
            batch.run(SoftCap(into, self._logit_cap))
