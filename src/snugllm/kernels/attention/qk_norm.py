"""One RMSNorm runs across all of a token's query heads, and another across its key heads.

Both operations take `qkv` as [tokens, query width + 2 * key width], with one rank's heads.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, Tile, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn


def _tile(query_width: int) -> Tile:
    block = power_of_two(query_width)
    return {"BLOCK": block, "num_warps": power_of_two(block // 512, most=16)}


@dataclass
class SumSquares(Operation[Tensor]):
    """Return the sum of the squares of each token's queries, and that of its keys, as [tokens, 2] float32."""

    qkv: Tensor
    query_width: int
    key_width: int
    counts_keys: bool  # If not, the second sum is 0.

    def output(self) -> Tensor:
        return self.qkv.new_empty(len(self.qkv), 2, dtype=torch.float32)

    def reference(self, out: Tensor) -> None:
        queries, keys, _ = self.qkv.split([self.query_width, self.key_width, self.key_width], dim=1)
        out[:, 0] = queries.float().square().sum(1)
        out[:, 1] = keys.float().square().sum(1) if self.counts_keys else 0

    def reference_scratch(self) -> int:
        return 4 * 3 * self.qkv.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _sum_squares,
                grid=lambda _: (len(out), 2),
                args={"sums": out, "qkv": self.qkv, "counts_keys": int(self.counts_keys)},
                constants={"QUERY_WIDTH": self.query_width, "KEY_WIDTH": self.key_width},
                tiles=[_tile(self.query_width)],
            )
        )


@dataclass
class NormAcrossHeads(Operation[Tensor]):
    """Normalise the queries and the keys in place."""

    qkv: Tensor
    weight: Tensor  # [query width + key width]
    query_width: int
    whole_query_width: int  # over all ranks
    whole_key_width: int
    eps: float
    sums: Tensor | None = None  # of squares, over all ranks. Without them, this rank has all the heads.

    def output(self) -> Tensor:
        return self.qkv

    def reference(self, out: Tensor) -> None:
        parts = [slice(self.query_width), slice(self.query_width, len(self.weight))]
        for index, whole_width in enumerate([self.whole_query_width, self.whole_key_width]):
            columns = parts[index]
            x = out[:, columns].float()
            squares = x.square().sum(1) if self.sums is None else self.sums[:, index]
            out[:, columns] = (x * torch.rsqrt(squares[:, None] / whole_width + self.eps)).mul_(self.weight[columns])

    def reference_scratch(self) -> int:
        return 4 * 4 * self.qkv.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _norm_across_heads,
                grid=lambda _: (len(out), 2),
                args={"qkv": out, "weight": self.weight, "sums": self.sums, "eps": float(self.eps)},
                constants={
                    "QUERY_WIDTH": self.query_width,
                    "KEY_WIDTH": len(self.weight) - self.query_width,
                    "WHOLE_QUERY_WIDTH": self.whole_query_width,
                    "WHOLE_KEY_WIDTH": self.whole_key_width,
                },
                tiles=[_tile(self.query_width)],
            )
        )


@triton.jit
def _own_columns(
    QUERY_WIDTH: tl.constexpr, KEY_WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A token's first program takes its queries, and the second its keys. Return their columns, offsets and mask."""
    is_key = tl.program_id(1)
    column = is_key * QUERY_WIDTH + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * (QUERY_WIDTH + 2 * KEY_WIDTH) + column
    return column, offsets, column < QUERY_WIDTH + is_key * KEY_WIDTH


@triton.jit(do_not_specialize=["counts_keys"])
def _sum_squares(
    sums: tl.tensor,
    qkv: tl.tensor,
    counts_keys: int,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    _, offsets, inside = _own_columns(QUERY_WIDTH, KEY_WIDTH, BLOCK)
    counts = (tl.program_id(1) == 0) | (counts_keys != 0)
    take_turn(launch_pdl)
    x = tl.load(qkv + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(sums + 2 * tl.program_id(0) + tl.program_id(1), tl.where(counts, tl.sum(x * x), 0.0))


@triton.jit
def _norm_across_heads(
    qkv: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    eps: float,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WHOLE_QUERY_WIDTH: tl.constexpr,
    WHOLE_KEY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    column, offsets, inside = _own_columns(QUERY_WIDTH, KEY_WIDTH, BLOCK)
    whole_width = tl.where(tl.program_id(1) == 0, WHOLE_QUERY_WIDTH, WHOLE_KEY_WIDTH)
    gain = tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    take_turn(launch_pdl)
    x = tl.load(qkv + offsets, mask=inside, other=0.0).to(tl.float32)
    squares = tl.sum(x * x) if sums is None else tl.load(sums + 2 * tl.program_id(0) + tl.program_id(1))
    tl.store(qkv + offsets, x * tl.rsqrt(squares / whole_width + eps) * gain, mask=inside)
