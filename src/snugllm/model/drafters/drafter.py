"""This is what every drafter does. A wrong draft is rejected, so no fault of a drafter changes an answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.decoder import Layers
from snugllm.model.experts.bank import Banks
from snugllm.model.slots import Slots
from snugllm.model.vocabulary import Vocabulary
from snugllm.model.weights.sources import Parameter
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.step import History


class StepFollower:
    """A drafter follows every step, so that it can propose in any. This class itself serves a model that has none."""

    parameters: Sequence[Parameter] = ()
    banks: Sequence[Banks] = ()  # of its routed experts, which run once for each draft

    def tap(self, layers: Layers) -> None:
        """Ask the model's layers for the residuals that it reads."""

    def begin(self, slot: int, history: History) -> None:
        """Learn a request's tokens, before its slot's first sample. No graph holds this."""

    def observe(self, hidden: Tensor) -> None:
        """Take the model's last hidden state of each token, which does not outlast the forward pass."""

    def follow(self, batch: Batch, slots: Slots) -> None:
        """Catch up with a step that has been accepted. `batch.inputs.following` has the token after each."""


class Drafter(StepFollower, ABC):
    """Every rank has one, and all must come to the same drafts."""

    @abstractmethod
    def propose(self, batch: Batch, slots: Slots, scratch: Tensor) -> None:
        """Write the bucket's drafts to `slots.drafts`. `scratch` has room for the logits of all its tokens."""


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(ABC):
    """Subclasses are frozen dataclasses that hold a drafter's sizes."""

    method: ClassVar[str]
    usual_drafts: ClassVar[int]
    drafts: int | None = None  # as the user gave them
    quantisation: Quantisation = field(default_factory=Quantisation)

    @property
    def most_drafts(self) -> int:
        return self.drafts or self.usual_drafts

    @abstractmethod
    def build(self, builder: Builder, vocabulary: Vocabulary) -> Drafter:
        """Build one rank's share, given the model's builder and its vocabulary."""
