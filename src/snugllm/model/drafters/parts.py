"""Drafters with weights are made of these parts, and of the model's own kinds of block."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from snugllm.kernels.norm import AddRmsNorm
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.decoder import Layers
from snugllm.model.vocabulary import Embedding, LmHead, Vocabulary

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


class NormStyle(NamedTuple):
    eps: float
    zero_centred: bool = False  # If so, a norm multiplies by 1 + weight.


class Norm:
    def __init__(self, builder: Builder, name: str, style: NormStyle, width: int | None = None) -> None:
        self.weight = builder.weights.plain([f"{name}.weight"], (width or builder.model.hidden_size,), "norm")
        self._style = style

    def __call__(self, batch: Batch, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalise `x`, or else add it to the residual in place and normalise that."""
        eps, zero_centred = self._style
        return batch.run(AddRmsNorm(x, residual, self.weight, eps, zero_centred=zero_centred))


def hide_first(batch: Batch, embeddings: Tensor) -> None:
    """Let the embeddings at position 0 count as zeros."""
    embeddings.masked_fill_(batch.inputs.positions[:, None] == 0, 0)


class Features:
    """These are the residuals that enter some of the model's layers or, with none named, its last hidden state."""

    def __init__(self, builder: Builder, layers: tuple[int, ...]) -> None:
        """The builder is the model's."""
        width = builder.model.hidden_size * (builder.model.stream.streams if layers else 1)
        shape = (builder.limits.max_num_batched_tokens, len(layers) or 1, width)
        self._rows = builder.arena.take("drafts", shape, builder.weights.dtype).zero_()
        self._layers = layers
        self.width = shape[1] * shape[2]

    def tap(self, layers: Layers) -> None:
        for index, layer in enumerate(self._layers):
            layers.tap(layer, into=self._rows[:, index])

    def observe(self, hidden: Tensor) -> None:
        if not self._layers:
            self._rows[: len(hidden), 0].copy_(hidden)

    def of_step(self, batch: Batch) -> Tensor:
        """Return those of each of the step's tokens, end to end."""
        return self._rows[: batch.bucket.tokens].flatten(1)


@dataclass(frozen=True)
class DraftVocabularySpec:
    """A drafter takes the model's embedding and head, unless it has its own."""

    has_embedding: bool = False
    head_size: int | None = None
    has_offsets: bool = False  # If so, `d2t` says how far each of the head's tokens is from its own row.


class DraftVocabulary:
    def __init__(self, builder: Builder, spec: DraftVocabularySpec, models: Vocabulary) -> None:
        self.embed = Embedding.of(builder, [EMBEDDING]) if spec.has_embedding else models.embedding
        self._head = LmHead.of(builder, HEAD, spec.head_size) if spec.head_size else models.head
        self._offsets = builder.weights.offsets("d2t", self._head.rows.whole) if spec.has_offsets else None
        self._last_token = builder.model.vocab_size - 1

    def likeliest(self, batch: Batch, hidden: Tensor, scratch: Tensor) -> Tensor:
        """Return each row's token, as int32. It is one of the model's, whatever the weights are."""
        logits = scratch.flatten()[: len(hidden) * self._head.rows.whole].view(len(hidden), -1)
        self._head(batch, hidden, into=logits)
        rows = logits.argmax(dim=1).int()
        if self._offsets is None:
            return rows
        return rows.add_(self._offsets.index_select(0, rows)).clamp_(0, self._last_token)
