"""A drafter with a checkpoint of its own is read with these, and checked against the model that it is to serve."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from snugllm.checkpoint.config import Config
from snugllm.model.drafters.parts import EMBEDDING, HEAD, DraftVocabularySpec
from snugllm.model.spec import ModelSpec
from snugllm.spec.errors import BadInputError


class DrafterFiles(NamedTuple):
    """The speculators library nests the layers' fields in its configs. Here they are at the top, as in others."""

    config: Config
    names: Collection[str] | None  # of the tensors, if they are at hand
    model: ModelSpec

    @property
    def is_speculators(self) -> bool:
        return bool(self.config.only("speculators_model_type"))

    def has(self, tensor: str, *, usually: bool) -> bool:
        return usually if self.names is None else tensor in self.names

    def mismatch(self, problem: str) -> BadInputError:
        return BadInputError(
            f"The drafter of {self.config.origin} does not belong to this model: {problem}. "
            "Name one that was trained for it."
        )

    def read_hidden_size(self) -> int:
        """Return the drafter's own hidden size, and check that of the features that it reads."""
        hidden = self.config.count("hidden_size")
        reads = self.config.count("target_hidden_size", hidden)
        if reads != self.model.hidden_size:
            raise self.mismatch(f"it reads a hidden size of {reads}, and the model's is {self.model.hidden_size}")
        return hidden

    def check_layers(self, layers: Sequence[int]) -> tuple[int, ...]:
        """Return the layers whose inputs the drafter reads, in the order in which they are computed."""
        count = len(self.model.layers)
        if not self.model.stream.is_one_sum:
            raise self.mismatch("it reads the residual, and the model has several")
        if self.config.count("num_target_layers", count) != count:
            raise self.mismatch(f"it is for {self.config.count('num_target_layers')} layers, and the model has {count}")
        for layer in layers:
            if not 0 <= layer <= count:
                raise self.mismatch(f"it reads the input of layer {layer}, and the model has {count} layers")
        return tuple(sorted(layers))

    def read_vocabulary(self, *, usually_has_head: bool) -> DraftVocabularySpec:
        size = self.model.vocab_size
        if self.config.count("vocab_size", size) != size:
            raise self.mismatch(f"it has {self.config.count('vocab_size'):,} tokens, and the model has {size:,}")
        head_size = self.config.count("draft_vocab_size", size, most=size)
        is_narrower = head_size < size
        cannot_share = self.config.count("hidden_size") != self.model.hidden_size
        has_head = is_narrower or cannot_share or self.has(HEAD, usually=usually_has_head or self.is_speculators)
        return DraftVocabularySpec(
            has_embedding=cannot_share or self.has(EMBEDDING, usually=self.is_speculators),
            head_size=head_size if has_head else None,
            has_offsets=is_narrower or (has_head and self.has("d2t", usually=False)),
        )
