"""From tokens to hidden states, and back to logits. Each rank has a run of the vocabulary."""

from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.collective import SumOverRanks
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.model.weights.parameters import Weights
from snugllm.spec.model import EMBEDDING, HEAD, ModelSpec


class Vocabulary:
    def __init__(self, weights: Weights, model: ModelSpec) -> None:
        rows, tied = weights.shard.vocabulary(model.vocab_size), model.tied_embeddings
        self.table = weights.plain([EMBEDDING, HEAD] if tied else [EMBEDDING], (rows, model.hidden_size), "embedding")
        self.head = Matrix.plain(self.table) if tied else weights.scorer([HEAD], rows, model.hidden_size, "head")
        self._own, self._split = rows.own, len(rows) < rows.whole
        self._logit_scale = model.logit_scale

    def embed(self, run: Run, tokens: Tensor) -> Tensor:
        if not self._split:
            return self.table.index_select(0, tokens)
        rows = tokens - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        return run(SumOverRanks(self.table.index_select(0, nearest).masked_fill_((rows != nearest)[:, None], 0)))

    def logits(self, run: Run, hidden: Tensor, into: Tensor) -> None:
        if self._split:  # A sum, unlike a gather, takes parts of unequal sizes.
            own = run(Linear(hidden, self.head, into=into.new_empty(len(into), len(self._own))))
            into.zero_()[:, self._own.start : self._own.stop] = own
            run(SumOverRanks(into))
        else:
            run(Linear(hidden, self.head, into=into))
        if self._logit_scale != 1:
            into.mul_(self._logit_scale)
