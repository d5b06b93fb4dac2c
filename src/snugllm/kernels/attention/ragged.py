"""The part of prefill that a kernel without pages can do: the last tokens of a span attending to each other.

A span's *square* is as many of its last tokens as make whole granules. Triton's kernels then resume from that result,
with the keys before the square.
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
    """All tensors are by the step's tokens. Only the squares' rows are written."""

    queries: Tensor  # [tokens, heads, key_dim]
    keys: Tensor  # [tokens, kv_heads, key_dim]
    values: Tensor  # [tokens, kv_heads, value_dim], which may be the end of longer rows
    shape: StepShape
    granule: int
    scale: float
    lse: Tensor  # [tokens, heads] float32, in base 2
    into: Tensor  # [tokens, heads, value_dim]

    backends = (TORCH_ON_CPU,)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries, self.keys, self.values

    @property
    def squares(self) -> Iterator[slice]:
        end = self.shape.short_tokens
        for _, new in self.shape.long_sizes:
            end += new
            if new >= self.granule:
                yield slice(end - (new - new % self.granule), end)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        group = self.queries.shape[1] // self.keys.shape[1]
        for tokens in self.squares:
            keys, values = (each[tokens].float().repeat_interleave(group, dim=1) for each in (self.keys, self.values))
            scores = torch.einsum("thd,khd->htk", self.queries[tokens].float(), keys).mul_(self.scale)
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu_(1), -torch.inf)
            out[tokens] = torch.einsum("htk,khd->thd", scores.softmax(-1), values)
            self.lse[tokens] = scores.logsumexp(-1).T * LOG2_E

    def reference_scratch(self) -> int:
        tokens, heads, width = self.queries.shape
        return 4 * tokens * heads * (3 * tokens + 5 * width)


@triton.jit
def square_of(tokens: tl.tensor, GRANULE: tl.constexpr) -> tl.tensor:
    """A granule of 0 stands for no library."""
    return tokens - tokens % GRANULE if GRANULE else tokens * 0
