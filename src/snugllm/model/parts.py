"""A decoder is made of blocks over a stream. These are what the two must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from snugllm.model.batch import Batch


@dataclass(frozen=True)
class KeyCost:
    """This is what one query costs for each key that it attends to, on one rank. `snug bench` finds floors by it."""

    bytes: float  # A key that stands for a group of tokens has its cost spread over them.
    flops: float
    window: int | None = None  # the most tokens that a query sees


@dataclass(frozen=True)
class StateCost:
    """This is what a request's recurrent state costs on one rank, however long its context."""

    bytes: int  # read and written in each step
    flops: int  # for each token


class Block(ABC):
    """A block is one rank's share of an attention, an MLP or a mixture of experts.

    Blocks with equal specs and formats must do equal work, since the planner may measure only the first of them.
    """

    key_costs: tuple[KeyCost, ...] = ()
    state_cost: StateCost | None = None

    @abstractmethod
    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        """Return this rank's part of the result, which is like `x`. None stands for zeros."""


class RememberingBlock(Block):
    """A drafter's attention is such a block, so that it can follow a step cheaply."""

    @abstractmethod
    def remember(self, batch: Batch, x: Tensor) -> None:
        """Fill its stores as a call would, and compute nothing else."""

    @staticmethod
    def of(block: Block) -> "RememberingBlock":
        assert isinstance(block, RememberingBlock)
        return block


class RouterInput:
    """Where a router has another input than its experts, the stream leaves it here until their result is written."""

    tensor: Tensor


class Stream(ABC):
    """The stream is the residual, with its norms and its sums over ranks. Blocks are counted from the model's first."""

    residual: Tensor  # as the last `read` found it, for drafters. Several streams lie end to end.

    @abstractmethod
    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        """Start a forward pass."""

    @abstractmethod
    def read(self, batch: Batch, block: int) -> Tensor:
        """Return a block's input. After the last block's, that of the head follows."""

    @abstractmethod
    def write(self, batch: Batch, block: int, part: Tensor) -> None:
        """Take this rank's part of a block's result."""

    @abstractmethod
    def end(self) -> None:
        """Let go of all that the pass has made."""
