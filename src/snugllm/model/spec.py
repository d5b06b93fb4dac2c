"""A model's architecture is frozen data: its layers' blocks, and the stream that joins them."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, Any

from snugllm.spec.formats import CacheType, DType
from snugllm.spec.quantisation import Quantisation

if TYPE_CHECKING:
    from snugllm.model.blocks.moe import MoeSpec
    from snugllm.model.builder import Builder
    from snugllm.model.drafters.drafter import DrafterSpec
    from snugllm.model.drafters.mtp import MtpLayer
    from snugllm.model.drafters.stream_mtp import StreamMtpLayer
    from snugllm.model.parts import Block, Stream


class BlockSpec(ABC):
    """Subclasses are frozen dataclasses that hold a block's sizes, and its tensors' names within a layer."""

    reads_all_streams = False  # If so, its input and its result have all the residual streams, end to end.
    has_large_table = False  # of which a token reads a few rows. The planner may move it to host memory.

    @abstractmethod
    def build(self, builder: "Builder", layer: str) -> "Block | None":
        """Build one rank's share of the block in the layer of this name, or return None if it has no share."""

    @property
    def moe(self) -> "MoeSpec | None":
        """These are the block's routed experts, if it has any. The planner may move them to host memory."""
        return None


class StreamSpec(ABC):
    """Subclasses are frozen dataclasses that say how blocks read and write the residual."""

    is_one_sum = True  # so that a drafter of another checkpoint can read it
    streams: int = 1

    @abstractmethod
    def build(self, builder: "Builder") -> "Stream":
        """Build the stream, which is whole on every rank."""


@dataclass(frozen=True)
class Sublayer:
    """A sublayer is a block, with the name of the norm through which it reads the stream."""

    norm: str
    block: BlockSpec
    post_norm: str | None = None  # of its result, in a stream that has such norms


@dataclass(frozen=True)
class Layer:
    name: str  # with which the names of its tensors begin
    sublayers: tuple[Sublayer, ...]


@dataclass(frozen=True)
class ModelSpec:
    family: str
    dtype: DType  # of activations, and of weights that are not quantised
    cache_dtype: CacheType
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]
    stream: StreamSpec
    embedding: str  # the name of its tensor
    head: str
    tied_embeddings: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Logits become cap * tanh(logit / cap).
    quantisation: Quantisation = field(default_factory=Quantisation)
    renamed: tuple[tuple[str, str], ...] = ()  # starts of the checkpoint's names, and what the layers call them
    skipped: tuple[str, ...] = ()  # starts of the names of tensors that generating text does not need
    mtp: "MtpLayer | StreamMtpLayer | None" = None  # that the config says the checkpoint has
    drafter: "DrafterSpec | None" = None  # that the options ask for

    def __post_init__(self) -> None:
        counts = {block.moe.experts for _, block in self.blocks if block.moe}
        assert len(counts) <= 1, "every block of routed experts must have the same number of experts"

    @property
    def blocks(self) -> list[tuple[str, BlockSpec]]:
        """These are all the blocks in their order, each with the name of its layer."""
        return [(layer.name, sublayer.block) for layer in self.layers for sublayer in layer.sublayers]

    @property
    def moe(self) -> "MoeSpec | None":
        """The first block of routed experts stands for all, since they have the same number of experts."""
        for _, block in self.blocks:
            if block.moe:
                return block.moe
        return None

    @property
    def has_large_tables(self) -> bool:
        return any(block.has_large_table for _, block in self.blocks)

    def identity(self) -> tuple[Any, ...]:
        """Return the plain values that decide, with the weights, what a prompt leaves in the stores."""
        layers = tuple(astuple(layer) for layer in self.layers)
        return self.vocab_size, self.hidden_size, layers, tuple(vars(self.stream).values())
