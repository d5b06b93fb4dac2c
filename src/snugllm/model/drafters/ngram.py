"""Prompt lookup needs no weights. It pays where an answer repeats its prompt or itself, as an edit of a file does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.rows.lookup import LookUpDrafts, RecordTokens
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.drafters.drafter import Drafter, DrafterSpec
from snugllm.model.slots import Slots
from snugllm.model.vocabulary import Vocabulary
from snugllm.spec.speculation import Speculation
from snugllm.spec.step import History

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 8


@dataclass(frozen=True, kw_only=True)
class NgramSpec(DrafterSpec):
    method = "ngram"
    usual_drafts = 7

    shortest: int  # match, in tokens
    longest: int

    def build(self, builder: Builder, vocabulary: Vocabulary) -> "Ngram":
        return Ngram(builder, self)


def read(asked: Speculation) -> NgramSpec:
    longest = asked.prompt_lookup_max or max(_LONGEST_MATCH, asked.prompt_lookup_min or 0)
    return NgramSpec(shortest=asked.prompt_lookup_min or min(_SHORTEST_MATCH, longest), longest=longest)


class Ngram(Drafter):
    def __init__(self, builder: Builder, spec: NgramSpec) -> None:
        limits = builder.limits
        self._spec = spec
        self._histories = builder.arena.take("drafts", (limits.max_num_seqs, limits.max_model_len), torch.int32).zero_()

    def begin(self, slot: int, history: History) -> None:
        tokens = torch.tensor([*history.prompt, *history.output], dtype=torch.int32)
        self._histories[slot, : len(tokens)].copy_(tokens, non_blocking=True)

    def follow(self, batch: Batch, slots: Slots) -> None:
        inputs = batch.inputs
        batch.run(RecordTokens(inputs.tokens, inputs.visible, inputs.token_spans, inputs.slots, into=self._histories))

    def propose(self, batch: Batch, slots: Slots, scratch: Tensor) -> None:
        batch.run(
            LookUpDrafts(
                histories=self._histories,
                slots=batch.inputs.slots,
                draft_limits=batch.inputs.draft_limits,
                slot_lengths=slots.lengths,
                last_sampled=slots.last_sampled,
                shortest=self._spec.shortest,
                longest=self._spec.longest,
                into=slots.drafts,
            )
        )
