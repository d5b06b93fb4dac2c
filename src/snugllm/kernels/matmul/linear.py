"""This is a dense matmul. On a GPU, cuBLAS takes most plain matrices, and Triton the rest and the smallest steps."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON, Backend, Target
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.launch import FEW_TOKENS, FEWEST_TOKENS, SOME_TOKENS, Launch, Launcher
from snugllm.kernels.matmul.decoded import multiply_decoded, multiply_plain
from snugllm.kernels.matmul.dense_gemm import launch_gemm
from snugllm.kernels.matmul.gemm import quantised_type
from snugllm.kernels.matmul.gemv import (
    gemv_args,
    gemv_rows,
    has_gemv,
    lane_matrices,
    sum_lanes,
)
from snugllm.kernels.matmul.gemv_tiles import gemv_choices, gemv_tiles
from snugllm.kernels.matmul.reference import matmul, matmul_scratch
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import let_next_start
from snugllm.spec.sizes import ceil_div

_FEW_ROWS = 520  # as a router has
_MANY_WEIGHTS = 2**23  # The GEMV reads a matrix from the L2 cache once for each token, which tells from this size.


class CublasBackend(Backend):
    name = "cublas"

    def refusal(self, work: "Linear", target: Target) -> str | None:
        if target.gpu and not work.matrix.layout.codec.needs_decoding and not work.smallness:
            return None
        return "it takes only unquantised matrices on a GPU, and Triton is faster for few tokens or rows"

    def run(self, operation: "Linear", out: Tensor, launcher: Launcher) -> None:
        operation.cublas(out)

    def scratch(self, operation: "Linear", target: Target) -> int:
        """Its one workspace lasts as long as the process, and is an allowance in the ledger."""
        return 0


CUBLAS = CublasBackend()


@dataclass
class Linear(Operation[Tensor]):
    """The result is `x @ matrix.T + bias`."""

    x: Tensor  # [tokens, columns]
    matrix: Matrix
    bias: Tensor | None = None
    into: Tensor | None = None  # [tokens, rows]; without a bias it may be float32, and is then not rounded

    backends = (CUBLAS, TRITON, NATIVE, TORCH_ON_CPU)

    @property
    def case(self) -> str:
        return ", ".join(filter(None, ["Linear", self.matrix.layout.kind, self.smallness]))

    @property
    def smallness(self) -> str | None:
        """This names what is small about the call, if anything is."""
        tokens = self.tiled_tokens(len(self.x))
        layout = self.matrix.layout
        is_large_and_plain = layout.rows * layout.columns >= _MANY_WEIGHTS and not layout.codec.needs_decoding
        if tokens <= (FEWEST_TOKENS if is_large_and_plain else FEW_TOKENS):
            return "few tokens"
        if tokens <= SOME_TOKENS and layout.rows <= _FEW_ROWS:
            return "few rows"
        return None

    def output(self) -> Tensor:
        if self.into is not None:
            return self.into
        return self.x.new_empty(len(self.x), self.matrix.layout.rows)

    def reference(self, out: Tensor) -> None:
        result = matmul(self.x, self.matrix)
        if self.bias is not None:
            result.add_(self.bias)
        out.copy_(result)

    def reference_scratch(self) -> int:
        return matmul_scratch(len(self.x), self.matrix)

    @property
    def suits_native(self) -> bool:
        return native.can_decode(self.matrix)

    def native(self, out: Tensor) -> None:
        scratch = native.scratch(self.native_scratch())
        native.call(
            "linear", out=out, x=self.x, bias=self.bias, matrix=self.matrix, tokens=len(self.x), scratch=scratch
        )

    def native_scratch(self) -> int:
        return native.linear_scratch(len(self.x), self.matrix.layout)

    def cublas(self, out: Tensor) -> None:
        multiply_plain(self.x, self.matrix.values, self.bias, out)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens = self.tiled_tokens(len(self.x))
        if tokens <= FEW_TOKENS and has_gemv(self.matrix):
            launch_gemv(self.x, self.matrix, self.bias, out, launcher)
        elif tokens <= SOME_TOKENS or quantised_type(self.x, self.matrix.layout, launcher.gpu):
            launch_gemm(self, out, launcher)
        else:
            multiply_decoded(self, out, launcher)


def launch_gemv(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, launcher: Launcher) -> None:
    """If `x` is [tokens, groups, columns], each group has a run of the rows, which must be of whole tiles."""
    tokens = len(x)
    layout = matrix.layout
    launcher(
        Launch(
            _dense_gemv,
            grid=lambda tile: (tokens * ceil_div(layout.rows, tile["BLOCK_N"]),),
            args={
                "out": out,
                "x": x,
                **gemv_args(matrix, launcher.gpu),
                "bias": bias,
                "tokens": tokens,
            },
            constants={"LAYOUT": layout, **({"GROUPS": x.shape[1]} if x.ndim == 3 else {})},
            tiles=gemv_tiles(matrix),
            size_class=FEW_TOKENS,
            # Where it starts early, timing it alone would say little of its time in a step.
            choices={} if launcher.gpu.overlaps_launches else gemv_choices(matrix),
        )
    )


@triton.jit(do_not_specialize=["tokens"])
def _dense_gemv(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    tokens: int,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    extras: tl.tensor = None,
    GROUPS: tl.constexpr = 1,
    launch_pdl: tl.constexpr = False,
) -> None:
    """Neighbouring programs take the same rows for different tokens, so the matrix leaves memory once."""
    let_next_start(launch_pdl)
    token = tl.program_id(0) % tokens
    first = tl.program_id(0) // tokens * BLOCK_N
    column = first + tl.arange(0, BLOCK_N)
    row = tl.minimum(column, LAYOUT.rows - 1)
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    lanes = lane_matrices(LAYOUT, 1, BLOCK_N, BLOCK_K)
    group = token if GROUPS == 1 else token * GROUPS + first // (LAYOUT.rows // GROUPS)
    inputs = x + group * LAYOUT.columns + lanes
    (sums,) = gemv_rows(inputs, values, scales, extras, lanes, (first,), LAYOUT, 1, BLOCK_N, BLOCK_K, launch_pdl)
    total = sum_lanes(sums, BLOCK_N)
    tl.store(out + token * LAYOUT.rows + column, total + offset, column < LAYOUT.rows)
