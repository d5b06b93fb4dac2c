"""MTP and EAGLE-3 are one layer that drafts a token at a time, from a state and the token that follows it.

A state is what the model made of a position, or else what the layer itself made of the one before. The layer's keys
depend on its inputs alone. So it follows a step, even a long prompt, without attending and without its MLP.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugllm.kernels.rows.keep import KeepLastAccepted
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.decoder import Layers
from snugllm.model.drafters.drafter import Drafter
from snugllm.model.drafters.parts import DraftVocabulary, Features, Norm, NormStyle
from snugllm.model.parts import Block, RememberingBlock
from snugllm.model.slots import Slots
from snugllm.model.spec import BlockSpec
from snugllm.spec.step import Bucket


@dataclass(frozen=True)
class ChainLayer:
    name: str
    attention: BlockSpec
    mlp: BlockSpec
    norms: NormStyle
    final_norm: str  # by its whole name
    passes_on_norm: bool  # whether its next state is what the head reads, and not the residual
    chooses_once: bool = False  # whether sparse attention reads the same keys for all of a row's drafts


class Chain(Drafter):
    def __init__(
        self, builder: Builder, features: Features, vocabulary: DraftVocabulary, *, state_width: int, chooses_once: bool
    ) -> None:
        """The builder is the drafter's own."""
        self.parameters = builder.weights.parameters
        self.banks = builder.banks
        self._features = features
        self._vocabulary = vocabulary
        self._chooses_once = chooses_once
        shape = (builder.limits.max_num_seqs, state_width)
        self._last_states = builder.arena.take("drafts", shape, builder.weights.dtype).zero_()  # by slot

    def state_of(self, batch: Batch, features: Tensor) -> Tensor:
        """Return the state of each position that the model has computed."""
        return features

    @abstractmethod
    def remember(self, batch: Batch, embeddings: Tensor, states: Tensor) -> None:
        """Fill the layer's stores, given the states and the tokens that follow them."""

    @abstractmethod
    def advance(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the whole layer. Return what the head reads, and the next states."""

    def tap(self, layers: Layers) -> None:
        self._features.tap(layers)

    def observe(self, hidden: Tensor) -> None:
        self._features.observe(hidden)

    def follow(self, batch: Batch, slots: Slots) -> None:
        inputs = batch.inputs
        states = self.state_of(batch, self._features.of_step(batch))
        self.remember(batch, self._vocabulary.embed(batch, inputs.following), states)
        batch.run(
            KeepLastAccepted(
                x=states,
                slots=inputs.slots,
                query_starts=inputs.query_starts,
                lengths=inputs.lengths,
                slot_lengths=slots.lengths,
                into=self._last_states,
            )
        )

    def propose(self, batch: Batch, slots: Slots, scratch: Tensor) -> None:
        """The first draft comes of the slot's last position. Later ones write keys, which `follow` will replace."""
        bucket = Bucket.decoding(batch.bucket.rows)
        single = replace(batch, bucket=bucket, inputs=batch.inputs.of_bucket(bucket))
        states = self._last_states.index_select(0, single.inputs.slots)
        tokens = single.inputs.tokens
        for index in range(batch.bucket.drafts):
            slots.place(single, shift=index - 1)
            hidden, states = self.advance(single, self._vocabulary.embed(single, tokens), states)
            tokens = self._vocabulary.likeliest(single, hidden, scratch)
            slots.drafts[: bucket.rows, index] = tokens
            single = replace(single, keeps_choice=self._chooses_once)


class PreNormChain(Chain):
    """Its layer has the usual residual."""

    def __init__(self, builder: Builder, layer: ChainLayer, features: Features, vocabulary: DraftVocabulary) -> None:
        hidden = builder.model.hidden_size
        super().__init__(builder, features, vocabulary, state_width=hidden, chooses_once=layer.chooses_once)
        self._layer = layer
        attention = layer.attention.build(builder, layer.name)
        self._attention = RememberingBlock.of(attention) if attention else None
        self._mlp_norm = Norm(builder, f"{layer.name}.post_attention_layernorm", layer.norms)
        self._mlp = layer.mlp.build(builder, layer.name)
        self._final_norm = Norm(builder, layer.final_norm, layer.norms)

    @abstractmethod
    def join(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention's input and the residual, given the states and the tokens that follow them."""

    def remember(self, batch: Batch, embeddings: Tensor, states: Tensor) -> None:
        if self._attention:
            x, _ = self.join(batch, embeddings, states)
            self._attention.remember(batch, x)

    def advance(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.join(batch, embeddings, states)
        x = self._mlp_norm(batch, _result(batch, self._attention, x, like=residual), residual)
        hidden = self._final_norm(batch, _result(batch, self._mlp, x, like=residual), residual)
        return hidden, hidden if self._layer.passes_on_norm else residual


def _result(batch: Batch, block: Block | None, x: Tensor, like: Tensor) -> Tensor:
    part = block(batch, x) if block else None
    return batch.sum_over_ranks(torch.zeros_like(like) if part is None else part)
