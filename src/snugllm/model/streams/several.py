"""A residual of several streams starts as copies of the embedding."""

from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import Stream


class SeveralStreams(Stream):
    """A result is added by the kernel that computes the next input, so it waits here until then."""

    _streams: Tensor  # [tokens, streams, hidden]
    _unadded: Tensor | None

    def __init__(self, builder: Builder) -> None:
        self._count = builder.model.stream.streams
        self._hidden = builder.model.hidden_size

    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        """A drafter gives each stream an embedding of its own."""
        self._streams = embeddings.view(len(embeddings), -1, self._hidden).expand(-1, self._count, -1).contiguous()
        self.residual = self._streams.flatten(1)
        self._unadded = None

    def write(self, batch: Batch, block: int, part: Tensor) -> None:
        self._unadded = batch.sum_over_ranks(part)

    def end(self) -> None:
        del self._streams, self.residual
