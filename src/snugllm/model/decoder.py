"""Every family's decoder is this loop over its blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec
from snugllm.model.vocabulary import Vocabulary


@dataclass
class BuiltBlock:
    layer: str
    block: Block | None  # None if this rank has no share of it
    kind: Hashable  # Blocks of one kind make the same launches and allocations.

    @classmethod
    def of(cls, builder: Builder, layer: str, spec: BlockSpec) -> "BuiltBlock":
        parameters = builder.weights.parameters
        first = len(parameters)
        block = spec.build(builder, layer)
        formats = tuple((each.tensor.shape, each.tensor.dtype, each.layout) for each in parameters[first:])
        return cls(layer, block, kind=(spec, formats))

    def compute(self, batch: Batch, x: Tensor) -> Tensor:
        part = self.block(batch, x) if self.block else None
        return torch.zeros_like(x) if part is None else part


ComputeBlock: TypeAlias = Callable[[BuiltBlock, Batch, Tensor], Tensor]


class Layers:
    """These are the blocks of the builder's model, over its stream."""

    def __init__(self, builder: Builder) -> None:
        model = builder.model
        self.stream = model.stream.build(builder)
        self.blocks = [BuiltBlock.of(builder, layer, spec) for layer, spec in model.blocks]
        self._first_blocks = [0, *accumulate(len(layer.sublayers) for layer in model.layers)]
        self._taps: dict[int, list[Tensor]] = {}  # by the block that reads the residual

    def tap(self, layer: int, into: Tensor) -> None:
        """In each pass, copy the residual that enters a layer, or leaves the last, to the first rows of `into`."""
        self._taps.setdefault(self._first_blocks[layer], []).append(into)

    def __call__(self, batch: Batch, embed: Callable[[], Tensor], compute: ComputeBlock = BuiltBlock.compute) -> Tensor:
        """Return the last hidden state of each token."""
        stream = self.stream
        # No variable holds an embedding, an input or a result, so each is freed as soon as it has been used.
        stream.begin(batch, embed())
        for index, block in enumerate(self.blocks):
            stream.write(batch, index, compute(block, batch, self._read(batch, index)))
        hidden = self._read(batch, len(self.blocks))
        stream.end()
        return hidden

    def _read(self, batch: Batch, block: int) -> Tensor:
        x = self.stream.read(batch, block)
        for tap in self._taps.get(block, ()):
            tap[: len(x)].copy_(self.stream.residual)
        return x


class Decoder:
    def __init__(self, builder: Builder) -> None:
        self.vocabulary = Vocabulary.of(builder)
        self.layers = Layers(builder)
        self.blocks = self.layers.blocks

    def __call__(self, batch: Batch, compute: ComputeBlock) -> Tensor:
        """Return the last hidden state of each of the step's tokens."""
        return self.layers(batch, partial(self.vocabulary.embedding, batch, batch.inputs.tokens), compute)
