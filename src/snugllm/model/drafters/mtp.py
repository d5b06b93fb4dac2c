"""Multi-token prediction (MTP) is one more of the model's own layers, which was trained with it.

Its input is a projection of a token's embedding and the model's last hidden state, each through a norm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.drafters.chain import ChainLayer, PreNormChain
from snugllm.model.drafters.drafter import Drafter, DrafterSpec
from snugllm.model.drafters.parts import DraftVocabulary, DraftVocabularySpec, Features, Norm, hide_first
from snugllm.model.drafters.stream_mtp import StreamMtpLayer
from snugllm.model.vocabulary import Vocabulary
from snugllm.spec.quantisation import Quantisation


@dataclass(frozen=True)
class MtpLayer:
    """A family describes its checkpoints' first such layer with this. All the names are whole."""

    prefix: str  # with which they all begin
    layer: ChainLayer
    embedding_norm: str
    hidden_norm: str
    projection: str
    hides_first_token: bool = False  # whether the embedding at position 0 counts as zeros

    def build(self, builder: Builder, quantisation: Quantisation, vocabulary: Vocabulary) -> "Mtp":
        return Mtp(builder, self, quantisation, vocabulary)


@dataclass(frozen=True, kw_only=True)
class MtpSpec(DrafterSpec):
    method = "mtp"
    usual_drafts = 3

    mtp: MtpLayer | StreamMtpLayer

    def build(self, builder: Builder, vocabulary: Vocabulary) -> Drafter:
        return self.mtp.build(builder, self.quantisation, vocabulary)


class Mtp(PreNormChain):
    """A checkpoint may repeat the model's embedding and head in this layer. Those copies stay on disk."""

    def __init__(self, builder: Builder, mtp: MtpLayer, quantisation: Quantisation, vocabulary: Vocabulary) -> None:
        hidden = builder.model.hidden_size
        norms = mtp.layer.norms
        own = builder.for_drafter(hidden, quantisation)
        super().__init__(own, mtp.layer, Features(builder, ()), DraftVocabulary(own, DraftVocabularySpec(), vocabulary))
        self._hides_first_token = mtp.hides_first_token
        self._embedding_norm = Norm(own, mtp.embedding_norm, norms)
        self._hidden_norm = Norm(own, mtp.hidden_norm, norms)
        self._projection = own.weights.scorer([f"{mtp.projection}.weight"], hidden, 2 * hidden, "matrix")
        self._attention_norm = Norm(own, f"{mtp.layer.name}.input_layernorm", norms)

    def join(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        if self._hides_first_token:
            hide_first(batch, embeddings)
        both = torch.cat([self._embedding_norm(batch, embeddings), self._hidden_norm(batch, states)], dim=1)
        residual = batch.run(Linear(both, self._projection))
        return self._attention_norm(batch, residual), residual
