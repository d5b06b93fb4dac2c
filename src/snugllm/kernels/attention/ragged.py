"""Ragged attention is the part of a prefill that a library's kernel can do without reading pages.

The *ragged part* of a span is the longest run of its last tokens whose length is a multiple of the library's
`ragged_multiple`. The library lets those tokens attend to each other. Triton's kernels then resume from that result,
with the keys before the ragged part.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.softmax import LOG2_E
from snugllm.kernels.backend import TORCH_ON_CPU
from snugllm.kernels.operation import Operation
from snugllm.spec.step import StepShape


@dataclass
class RaggedAttention(Operation[Tensor]):
    """The tokens of each long span's ragged part attend causally to each other.

    Every tensor has a row for each of the step's tokens, but only the rows of the ragged parts are written.
    """

    queries: Tensor  # [tokens, heads, key_dim]
    keys: Tensor  # [tokens, kv_heads, key_dim]
    values: Tensor  # [tokens, kv_heads, value_dim], which may be the end of longer rows
    shape: StepShape
    ragged_multiple: int
    scale: float
    lse: Tensor  # [tokens, heads] float32: receives the log-sum-exp of each query's scores, in base 2
    into: Tensor  # [tokens, heads, value_dim]

    backends = (TORCH_ON_CPU,)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries, self.keys, self.values

    @property
    def ragged_parts(self) -> Iterator[slice]:
        """Yield the tokens of each ragged part that is not empty."""
        end = self.shape.short_tokens
        for _, new_tokens in self.shape.long_sizes:
            end += new_tokens
            length = new_tokens - new_tokens % self.ragged_multiple
            if length:
                yield slice(end - length, end)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        group = self.queries.shape[1] // self.keys.shape[1]
        for tokens in self.ragged_parts:
            keys = self.keys[tokens].float().repeat_interleave(group, dim=1)
            values = self.values[tokens].float().repeat_interleave(group, dim=1)
            scores = torch.einsum("thd,khd->htk", self.queries[tokens].float(), keys).mul_(self.scale)
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu_(1), -torch.inf)
            out[tokens] = torch.einsum("htk,khd->thd", scores.softmax(-1), values)
            self.lse[tokens] = scores.logsumexp(-1).T * LOG2_E

    def reference_scratch(self) -> int:
        tokens, heads, width = self.queries.shape
        return 4 * tokens * heads * (3 * tokens + 5 * width)


@triton.jit
def ragged_length(tokens: tl.tensor, RAGGED_MULTIPLE: tl.constexpr) -> tl.tensor:
    """Return how many of a span's tokens are in its ragged part. A multiple of 0 means that no library takes any."""
    return tokens - tokens % RAGGED_MULTIPLE if RAGGED_MULTIPLE else tokens * 0
