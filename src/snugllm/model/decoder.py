"""Every family's decoder is this loop over its blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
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


class Decoder:
    def __init__(self, builder: Builder) -> None:
        self.vocabulary = Vocabulary(builder)
        self.stream = builder.model.stream.build(builder)
        self.blocks = [BuiltBlock.of(builder, layer, spec) for layer, spec in builder.model.blocks]

    def __call__(self, batch: Batch, tokens: Tensor, compute: ComputeBlock) -> Tensor:
        """Return the last hidden state of each token."""
        stream = self.stream
        stream.begin(batch, self.vocabulary.embed(batch, tokens))
        for index, block in enumerate(self.blocks):
            # No variable holds the input or the result, so each is freed as soon as it has been used.
            stream.write(batch, index, compute(block, batch, stream.read(batch, index)))
        return stream.end(batch)
