"""Multi-token prediction (MTP) is one more of the model's own layers, which was trained with it.

Its input is a projection of a token's embedding and the model's last hidden state, each through a norm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.drafters.chain import Chain, ChainLayer
from snugllm.model.drafters.drafter import DrafterSpec
from snugllm.model.drafters.parts import DraftVocabulary, DraftVocabularySpec, Features, Norm
from snugllm.model.vocabulary import Vocabulary


@dataclass(frozen=True)
class MtpLayer:
    """A family describes its checkpoints' first such layer with this. All the names are whole."""

    prefix: str  # with which they all begin
    layer: ChainLayer
    embedding_norm: str
    hidden_norm: str
    projection: str
    hides_first_token: bool = False  # whether the embedding at position 0 counts as zeros


@dataclass(frozen=True, kw_only=True)
class MtpSpec(DrafterSpec):
    method = "mtp"
    usual_drafts = 3

    mtp: MtpLayer

    def build(self, builder: Builder, vocabulary: Vocabulary) -> "Mtp":
        return Mtp(builder, self, vocabulary)


class Mtp(Chain):
    """A checkpoint may repeat the model's embedding and head in this layer. Those copies stay on disk."""

    def __init__(self, builder: Builder, spec: MtpSpec, vocabulary: Vocabulary) -> None:
        mtp = spec.mtp
        hidden = builder.model.hidden_size
        norms = mtp.layer.norms
        own = builder.for_drafter(hidden, spec.quantisation)
        super().__init__(own, mtp.layer, Features(builder, ()), DraftVocabulary(own, DraftVocabularySpec(), vocabulary))
        self._hides_first_token = mtp.hides_first_token
        self._embedding_norm = Norm(own, mtp.embedding_norm, norms)
        self._hidden_norm = Norm(own, mtp.hidden_norm, norms)
        self._projection = own.weights.scorer([f"{mtp.projection}.weight"], hidden, 2 * hidden, "matrix")
        self._attention_norm = Norm(own, f"{mtp.layer.name}.input_layernorm", norms)

    def state_of(self, batch: Batch, features: Tensor) -> Tensor:
        return features

    def join(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        if self._hides_first_token:
            embeddings.masked_fill_(batch.inputs.positions[:, None] == 0, 0)
        both = torch.cat([self._embedding_norm(batch, embeddings), self._hidden_norm(batch, states)], dim=1)
        residual = batch.run(Linear(both, self._projection))
        return self._attention_norm(batch, residual), residual
