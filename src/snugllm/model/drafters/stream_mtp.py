"""In a model with several residual streams, multi-token prediction may keep them apart.

Its states are then the streams that leave the model's last layer. Each is projected, and takes the token's embedding.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.streams.gated import AddToStreams
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.decoder import Layers
from snugllm.model.drafters.chain import Chain
from snugllm.model.drafters.parts import DraftVocabulary, DraftVocabularySpec, Features, Norm, NormStyle, hide_first
from snugllm.model.parts import RememberingBlock
from snugllm.model.spec import Layer, StreamSpec
from snugllm.model.vocabulary import Vocabulary
from snugllm.spec.quantisation import Quantisation


@dataclass(frozen=True)
class StreamMtpLayer:
    """A family describes its checkpoints' first such layer with this. All the names are whole."""

    prefix: str  # with which they all begin
    layer: Layer
    stream: StreamSpec
    norms: NormStyle
    embedding_norm: str
    hidden_norm: str
    embedding_projection: str
    hidden_projection: str
    has_norm_per_stream: bool = False  # whether each stream has zero-centred weights of its own in `hidden_norm`
    hides_first_token: bool = False  # whether the embedding at position 0 counts as zeros
    chooses_once: bool = False  # whether sparse attention reads the same keys for all of a row's drafts

    def build(self, builder: Builder, quantisation: Quantisation, vocabulary: Vocabulary) -> "StreamMtp":
        return StreamMtp(builder, self, quantisation, vocabulary)


class StreamMtp(Chain):
    def __init__(
        self, builder: Builder, mtp: StreamMtpLayer, quantisation: Quantisation, vocabulary: Vocabulary
    ) -> None:
        hidden = builder.model.hidden_size
        features = Features(builder, layers=(len(builder.model.layers),))
        own = builder.for_drafter(hidden, quantisation)
        own.model = replace(own.model, layers=(mtp.layer,), stream=mtp.stream)
        drafts = DraftVocabulary(own, DraftVocabularySpec(), vocabulary)
        super().__init__(own, features, drafts, state_width=features.width, chooses_once=mtp.chooses_once)
        self._mtp = mtp
        self._embedding_norm = Norm(own, mtp.embedding_norm, mtp.norms)
        self._hidden_norm = Norm(own, mtp.hidden_norm, mtp.norms, features.width if mtp.has_norm_per_stream else hidden)
        self._embedding_projection, self._hidden_projection = (
            own.weights.matrix({name: hidden}, hidden) for name in (mtp.embedding_projection, mtp.hidden_projection)
        )
        self._layers = Layers(own)
        self._next_states = own.arena.take("drafts", (own.limits.max_num_seqs, features.width), own.weights.dtype)
        self._layers.tap(1, into=self._next_states)

    def remember(self, batch: Batch, embeddings: Tensor, states: Tensor) -> None:
        attention = self._layers.blocks[0].block
        if attention:
            stream = self._layers.stream
            stream.begin(batch, self._join(batch, embeddings, states))
            RememberingBlock.of(attention).remember(batch, stream.read(batch, 0))
            stream.end()

    def advance(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._layers(batch, lambda: self._join(batch, embeddings, states))
        return hidden, self._next_states[: len(hidden)]

    def _join(self, batch: Batch, embeddings: Tensor, states: Tensor) -> Tensor:
        """Return the layer's streams, end to end."""
        tokens, hidden = embeddings.shape
        if self._mtp.hides_first_token:
            hide_first(batch, embeddings)
        if self._mtp.has_norm_per_stream:
            weight = self._hidden_norm.weight.view(-1, hidden)
            normed = batch.run(AddToStreams(states.view(tokens, -1, hidden), None, None, weight, self._mtp.norms.eps))
        else:
            normed = self._hidden_norm(batch, states.view(-1, hidden))
        # Its rows outnumber the tokens, and the planner's buckets follow the size classes of the tokens.
        projection = Linear(normed.view(-1, hidden), self._hidden_projection).tiled_for(tokens)
        streams = batch.run(projection).view(tokens, -1, hidden)
        streams += batch.run(Linear(self._embedding_norm(batch, embeddings), self._embedding_projection))[:, None]
        return streams.flatten(1)
