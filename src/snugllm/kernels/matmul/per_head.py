"""Products with each head's own rows of the matrix that expands a latent, which absorbed attention needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix, decode_tile
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, Tile, power_of_two, shrinking, size_class
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start


@dataclass
class PerHeadMatmul(Operation[Tensor]):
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
        few, weights = tokens <= FEW_TOKENS, (readable(matrix.values, launcher.gpu), matrix.scales, matrix.zeros)
        across = "BLOCK_RANK" if self.absorb else "BLOCK_ROWS"
        launcher(
            Launch(
                _head_vector if few else _head_product,
                grid=lambda tile: (
                    triton.cdiv(tokens, tile.get("BLOCK_M", 1)),
                    triton.cdiv(width, tile[across]),
                    heads,
                ),
                args=(out, self.x, *weights, *(() if few else (tokens,))),
                constants={
                    "LAYOUT": matrix.layout,
                    "HEADS": heads,
                    "X_WIDTH": self.x.shape[2],
                    "FIRST_ROW": self.rows.start,
                    "ROWS": len(self.rows),
                    "ABSORB": self.absorb,
                },
                tiles=self._vector_tiles() if few else self._tiles(size_class(tokens) > 64 and out.itemsize == 2),
                size_class=size_class(tokens),
            )
        )

    def _vector_tiles(self) -> list[Tile]:
        rows, rank = power_of_two(len(self.rows)), power_of_two(self.matrix.layout.columns, least=32)
        return [{"BLOCK_ROWS": rows if self.absorb else 8, "BLOCK_RANK": 32 if self.absorb else rank, "num_warps": 2}]

    def _tiles(self, many: bool) -> Iterator[Tile]:
        best = {
            "BLOCK_M": 64 if many else 16,
            "BLOCK_ROWS": power_of_two(len(self.rows), least=16, most=64 if self.absorb or many else 32),
            "BLOCK_RANK": power_of_two(self.matrix.layout.columns, least=32, most=64 if self.absorb or many else 128),
            "num_warps": 4,
            "num_stages": 3,
        }
        return shrinking(best, BLOCK_RANK=32, BLOCK_ROWS=16, BLOCK_M=16)


@triton.jit
def _head_vector(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    LAYOUT: tl.constexpr,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    ABSORB: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """For one token. A tile covers the whole side that is summed, and is fetched before the input exists."""
    head = tl.program_id(2)
    own = tl.program_id(0) * HEADS + head
    first = tl.program_id(1) * BLOCK_RANK if ABSORB else 0
    row = (0 if ABSORB else tl.program_id(1) * BLOCK_ROWS) + tl.arange(0, BLOCK_ROWS)
    column = first + tl.arange(0, BLOCK_RANK)
    matrix_row = head * (LAYOUT.rows // HEADS) + FIRST_ROW + tl.minimum(row, ROWS - 1)
    let_next_start(launch_pdl)
    weights = decode_tile(values, scales, zeros, matrix_row, first, x.dtype.element_ty, LAYOUT, BLOCK_RANK)
    await_earlier(launch_pdl)
    if ABSORB:
        inputs = tl.load(x + own * X_WIDTH + row[:, None], row[:, None] < ROWS, 0.0)
        total = tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), axis=0)
        tl.store(out + own * LAYOUT.columns + column, total, column < LAYOUT.columns)
    else:
        inputs = tl.load(x + own * X_WIDTH + column[None, :], column[None, :] < LAYOUT.columns, 0.0)
        tl.store(out + own * ROWS + row, tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), axis=1), row < ROWS)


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
