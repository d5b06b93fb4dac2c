"""Each head, or each group of heads, is multiplied by its own rows of one matrix, as in absorbed MLA."""

from collections.abc import Iterable
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, Tile, coarse_class, power_of_two, shrinking
from snugllm.kernels.matmul.gemv import has_gemv
from snugllm.kernels.matmul.linear import launch_gemv
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start
from snugllm.spec.sizes import ceil_div

_WHOLE_TILES = 64  # rows, of any tile of the dense GEMV
_WIDE = 2048  # columns, which a group of heads has and no latent does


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

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    @property
    def case(self) -> str:
        return "PerHeadMatmul" if self.suits_native else f"PerHeadMatmul, {self.matrix.layout.kind}"

    def output(self) -> Tensor:
        if self.into is not None:
            return self.into
        tokens, heads, _ = self.x.shape
        width = self.matrix.layout.columns if self.absorb else len(self.rows)
        return self.x.new_empty(tokens, heads, width)

    def reference(self, out: Tensor) -> None:
        heads = self.x.shape[1]
        run = self.matrix.layout.rows // heads
        for head in range(heads):
            weights = self.matrix.decoded(head * run + self.rows.start, head * run + self.rows.stop)
            if self.absorb:
                out[:, head] = self.x[:, head, : len(self.rows)].float() @ weights
            else:
                out[:, head] = self.x[:, head].float() @ weights.T

    def reference_scratch(self) -> int:
        sides = len(self.rows) + self.matrix.layout.columns
        return 2 * self.matrix.decoding_scratch(len(self.rows)) + 4 * len(self.x) * sides

    @property
    def suits_native(self) -> bool:
        return native.has_float_weights(self.matrix)

    def native(self, out: Tensor) -> None:
        tokens, heads, x_width = self.x.shape
        native.call(
            "per_head_matmul",
            out=out,
            x=self.x,
            matrix=self.matrix,
            tokens=tokens,
            heads=heads,
            x_width=x_width,
            first_row=self.rows.start,
            rows=len(self.rows),
            absorb=self.absorb,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, width = out.shape
        args: dict[str, Tensor | int | None] = {
            "out": out,
            "x": self.x,
            "values": readable(self.matrix.values, launcher.gpu),
            "scales": self.matrix.scales,
            "extras": self.matrix.extras,
        }
        tiled_for = coarse_class(self.tiled_tokens(tokens))
        if tiled_for <= FEW_TOKENS and self._suits_dense_gemv:
            launch_gemv(self.x, self.matrix, None, out, launcher)
            return
        if tiled_for <= FEW_TOKENS:
            kernel = _head_gemv
            tiles = self._gemv_tiles()
        else:
            kernel = _head_gemm
            tiles = self._gemm_tiles(many=tiled_for > 64 and out.itemsize == 2)
            args["tokens"] = tokens
        across = "BLOCK_RANK" if self.absorb else "BLOCK_ROWS"

        def grid(tile: Tile) -> tuple[int, int, int]:
            return ceil_div(tokens, tile.get("BLOCK_M", 1)), ceil_div(width, tile[across]), heads

        launcher(
            Launch(
                kernel,
                grid=grid,
                args=args,
                constants={
                    "LAYOUT": self.matrix.layout,
                    "HEADS": heads,
                    "X_WIDTH": self.x.shape[2],
                    "FIRST_ROW": self.rows.start,
                    "ROWS": len(self.rows),
                    "ABSORB": self.absorb,
                },
                tiles=tiles,
                size_class=tiled_for,
            )
        )

    @property
    def _suits_dense_gemv(self) -> bool:
        """That kernel is faster, and takes heads that use all their rows."""
        uses_all_rows = not self.absorb and len(self.rows) * self.x.shape[1] == self.matrix.layout.rows
        return uses_all_rows and len(self.rows) % _WHOLE_TILES == 0 and has_gemv(self.matrix)

    def _gemv_tiles(self) -> Iterable[Tile]:
        if self.absorb:
            return [{"BLOCK_ROWS": power_of_two(len(self.rows)), "BLOCK_RANK": 32, "num_warps": 2}]
        block = power_of_two(self.matrix.layout.columns, least=32)
        if block >= _WIDE:
            return [{"BLOCK_ROWS": power_of_two(16384 // block, most=8), "BLOCK_RANK": block, "num_warps": 4}]
        return [{"BLOCK_ROWS": 8, "BLOCK_RANK": block, "num_warps": 2}]

    def _gemm_tiles(self, *, many: bool) -> Iterable[Tile]:
        square = self.absorb or many
        best = {
            "BLOCK_M": 64 if many else 16,
            "BLOCK_ROWS": power_of_two(len(self.rows), least=16, most=64 if square else 32),
            "BLOCK_RANK": power_of_two(self.matrix.layout.columns, least=32, most=64 if square else 128),
            "num_warps": 4,
            "num_stages": 3,
        }
        if many and self.matrix.layout.columns >= _WIDE:
            best |= {"BLOCK_M": 128, "BLOCK_ROWS": power_of_two(len(self.rows), least=16, most=128), "num_warps": 8}
        return shrinking(best, BLOCK_RANK=32, BLOCK_ROWS=16, BLOCK_M=16)


@triton.jit
def _head_gemv(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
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
    """A program takes one token. Its tile covers the side that is summed, and is fetched before the input exists."""
    head = tl.program_id(2)
    own = tl.program_id(0) * HEADS + head
    first = tl.program_id(1) * BLOCK_RANK if ABSORB else 0
    row = (0 if ABSORB else tl.program_id(1) * BLOCK_ROWS) + tl.arange(0, BLOCK_ROWS)
    column = first + tl.arange(0, BLOCK_RANK)
    matrix_row = head * (LAYOUT.rows // HEADS) + FIRST_ROW + tl.minimum(row, ROWS - 1)
    let_next_start(launch_pdl and not ABSORB)
    weights = LAYOUT.codec.decode_tile(
        values, scales, extras, matrix_row, first, x.dtype.element_ty, LAYOUT, BLOCK_RANK
    )
    await_earlier(launch_pdl)
    if ABSORB:
        let_next_start(launch_pdl)  # Attention comes next.
        inputs = tl.load(x + own * X_WIDTH + row[:, None], row[:, None] < ROWS, 0.0)
        total = tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), axis=0)
        tl.store(out + own * LAYOUT.columns + column, total, column < LAYOUT.columns)
    else:
        inputs = tl.load(x + own * X_WIDTH + column[None, :], column[None, :] < LAYOUT.columns, 0.0)
        target = out + own * ROWS + row
        tl.store(target, tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), axis=1), row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _head_gemm(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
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
    launch_pdl: tl.constexpr = False,
) -> None:
    DEPTH: tl.constexpr = ROWS if ABSORB else LAYOUT.columns
    WIDTH: tl.constexpr = LAYOUT.columns if ABSORB else ROWS
    BLOCK_DEPTH: tl.constexpr = BLOCK_ROWS if ABSORB else BLOCK_RANK
    BLOCK_WIDTH: tl.constexpr = BLOCK_RANK if ABSORB else BLOCK_ROWS
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first_column = tl.program_id(1) * BLOCK_WIDTH
    head = tl.program_id(2)
    own = token.to(tl.int64) * HEADS + head

    total = tl.zeros((BLOCK_M, BLOCK_WIDTH), tl.float32)
    await_earlier(launch_pdl)
    for first in range(0, DEPTH, BLOCK_DEPTH):
        depth = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        a = tl.load(x + own * X_WIDTH + depth, (token < tokens) & (depth < DEPTH), 0.0)
        top = first if ABSORB else first_column
        left = first_column if ABSORB else first
        row = tl.minimum(top + tl.arange(0, BLOCK_ROWS), ROWS - 1)
        row += head * (LAYOUT.rows // HEADS) + FIRST_ROW
        b = LAYOUT.codec.decode_tile(values, scales, extras, row, left, a.dtype, LAYOUT, BLOCK_RANK)
        if ABSORB:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    let_next_start(launch_pdl)
    column = first_column + tl.arange(0, BLOCK_WIDTH)[None, :]
    tl.store(out + own * WIDTH + column, total, (token < tokens) & (column < WIDTH))
