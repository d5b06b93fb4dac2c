"""Products with each head's own rows of the matrix that expands a latent, which absorbed attention needs."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking, size_class
from snugllm.kernels.matrix import Matrix, decode_tile
from snugllm.kernels.operation import Operation


@dataclass
class HeadProduct(Operation[Tensor]):
    """Each head has a run of the matrix's rows, and this takes those in `rows` of each run.

    `absorb` carries a query into the latent's space: `x[..., :len(rows)] @ weights`. Otherwise a latent is
    expanded: `x @ weights.T`.
    """

    x: Tensor  # [tokens, heads, width]
    matrix: Matrix  # [heads * run, rank]
    rows: range
    absorb: bool
    into: Tensor | None = None

    def output(self) -> Tensor:
        width = self.matrix.layout.columns if self.absorb else len(self.rows)
        return self.x.new_empty(*self.x.shape[:2], width) if self.into is None else self.into

    def reference(self, out: Tensor) -> None:
        run = self.matrix.layout.rows // self.x.shape[1]
        for head, (x, result) in enumerate(zip(self.x.unbind(1), out.unbind(1), strict=True)):
            weights = self.matrix.decoded(head * run + self.rows.start, head * run + self.rows.stop)
            result.copy_(x[:, : len(self.rows)].float() @ weights if self.absorb else x.float() @ weights.T)

    def reference_scratch(self) -> int:
        sides = len(self.rows) + self.matrix.layout.columns
        return 2 * self.matrix.decoding_scratch(len(self.rows)) + 4 * len(self.x) * sides

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, heads, width), matrix = out.shape, self.matrix
        many = size_class(tokens) > 64 and out.itemsize == 2
        best = {
            "BLOCK_M": 64 if many else 16,
            "BLOCK_ROWS": power_of_two(len(self.rows), least=16, most=64 if self.absorb or many else 32),
            "BLOCK_RANK": power_of_two(matrix.layout.columns, least=32, most=64 if self.absorb or many else 128),
            "num_warps": 4,
            "num_stages": 3,
        }
        across = "BLOCK_RANK" if self.absorb else "BLOCK_ROWS"
        launcher(
            Launch(
                _head_product,
                grid=lambda tile: (triton.cdiv(tokens, tile["BLOCK_M"]), triton.cdiv(width, tile[across]), heads),
                args=(out, self.x, readable(matrix.values, launcher.gpu), matrix.scales, matrix.zeros, tokens),
                constants={
                    "LAYOUT": matrix.layout,
                    "HEADS": heads,
                    "X_WIDTH": self.x.shape[2],
                    "FIRST_ROW": self.rows.start,
                    "ROWS": len(self.rows),
                    "ABSORB": self.absorb,
                },
                tiles=shrinking(best, BLOCK_RANK=32, BLOCK_ROWS=16, BLOCK_M=16),
                size_class=size_class(tokens),
            )
        )


@triton.jit(do_not_specialize=["tokens"])
def _head_product(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    tokens: int,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    ABSORB: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = ROWS if ABSORB else LAYOUT.columns
    WIDTH: tl.constexpr = LAYOUT.columns if ABSORB else ROWS
    BLOCK_DEPTH: tl.constexpr = BLOCK_ROWS if ABSORB else BLOCK_RANK
    BLOCK_WIDTH: tl.constexpr = BLOCK_RANK if ABSORB else BLOCK_ROWS
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first_column, head = tl.program_id(1) * BLOCK_WIDTH, tl.program_id(2)
    own = token.to(tl.int64) * HEADS + head

    total = tl.zeros((BLOCK_M, BLOCK_WIDTH), tl.float32)
    for first in range(0, DEPTH, BLOCK_DEPTH):
        depth = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        a = tl.load(x + own * X_WIDTH + depth, (token < tokens) & (depth < DEPTH), 0.0)
        row = tl.minimum((first if ABSORB else first_column) + tl.arange(0, BLOCK_ROWS), ROWS - 1)
        row += head * (LAYOUT.rows // HEADS) + FIRST_ROW
        b = decode_tile(values, scales, zeros, row, first_column if ABSORB else first, a.dtype, LAYOUT, BLOCK_RANK)
        if ABSORB:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    column = first_column + tl.arange(0, BLOCK_WIDTH)[None, :]
    tl.store(out + own * WIDTH + column, total, (token < tokens) & (column < WIDTH))
