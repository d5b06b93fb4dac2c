"""This is a dense matmul. On a GPU, cuBLAS takes plain matrices, and Triton quantised ones and the smallest steps."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON, Backend, Target
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, power_of_two, size_class
from snugllm.kernels.matmul.gemm import GemmOperands, gemm_tile
from snugllm.kernels.matmul.gemv import gemv_choices, gemv_rows, gemv_tiles, suits_gemv
from snugllm.kernels.matmul.reference import matmul, matmul_scratch
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import let_next_start
from snugllm.spec.sizes import ceil_div

_BAND = tl.constexpr(8)  # blocks of tokens


class CublasBackend(Backend):
    name = "cublas"

    def refusal(self, work: "Linear", target: Target) -> str | None:
        if target.gpu and not work.matrix.layout.codec.needs_decoding and len(work.x) > FEW_TOKENS:
            return None
        return f"it takes only unquantised matrices on a GPU, for more than {FEW_TOKENS} tokens"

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
        name = f"Linear, {self.matrix.layout.kind}"
        if len(self.x) <= FEW_TOKENS:
            return f"{name}, few tokens"
        return name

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
        weight = self.matrix.values
        if self.bias is not None:
            torch.addmm(self.bias, self.x, weight.T, out=out)
        elif out.dtype == self.x.dtype:
            torch.mm(self.x, weight.T, out=out)
        else:
            torch.mm(self.x, weight.T, out_dtype=out.dtype, out=out)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        if suits_gemv(len(self.x), self.matrix):
            self._launch_gemv(out, launcher)
        else:
            self._launch_gemm(out, launcher)

    def _launch_gemv(self, out: Tensor, launcher: Launcher) -> None:
        tokens = len(self.x)
        layout = self.matrix.layout
        launcher(
            Launch(
                _dense_gemv,
                grid=lambda tile: (tokens * ceil_div(layout.rows, tile["BLOCK_N"]),),
                args={
                    "out": out,
                    "x": self.x,
                    "values": readable(self.matrix.values, launcher.gpu),
                    "scales": self.matrix.scales,
                    "bias": self.bias,
                    "tokens": tokens,
                },
                constants={"LAYOUT": layout},
                tiles=gemv_tiles(self.matrix, rows_per_output=1, dense=True),
                size_class=FEW_TOKENS,
                # Where it starts early, timing it alone would say little of its time in a step.
                choices={} if launcher.gpu.overlaps_launches else gemv_choices(self.matrix),
            )
        )

    def _launch_gemm(self, out: Tensor, launcher: Launcher) -> None:
        tokens = len(self.x)
        layout = self.matrix.layout
        operands = GemmOperands.prepare(self.x, self.matrix, launcher)
        widest = power_of_two(layout.rows // launcher.gpu.multiprocessors + 1, least=16)
        launcher(
            Launch(
                _dense_gemm,
                grid=lambda tile: (ceil_div(tokens, tile["BLOCK_M"]) * ceil_div(layout.rows, tile["BLOCK_N"]),),
                args={"out": out, **operands.args, "bias": self.bias, "tokens": tokens},
                constants={"LAYOUT": layout},
                tiles=operands.tiles(tokens=size_class(tokens), widest=widest),
                size_class=size_class(tokens),
                choices=operands.choices(),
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
    launch_pdl: tl.constexpr = False,
) -> None:
    """Neighbouring programs take the same rows for different tokens, so the matrix leaves memory once."""
    let_next_start(launch_pdl)
    token = tl.program_id(0) % tokens
    column = tl.program_id(0) // tokens * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.minimum(column, LAYOUT.rows - 1)
    only = tl.arange(0, 1)  # There is one vector, and one matrix.
    offset = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    inputs = x + token * LAYOUT.columns + only
    total = gemv_rows(inputs, values, scales, only, row, LAYOUT, BLOCK_K, launch_pdl)
    tl.store(out + token * LAYOUT.rows + column, total + offset, column < LAYOUT.rows)


@triton.jit(do_not_specialize=["tokens"])
def _dense_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    bias: tl.tensor,
    tokens: int,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Programs go down a band of token blocks before they go across, so that neighbours share both inputs."""
    N: tl.constexpr = LAYOUT.rows
    band = tl.program_id(0) // (_BAND * tl.cdiv(N, BLOCK_N))
    place = tl.program_id(0) % (_BAND * tl.cdiv(N, BLOCK_N))
    height = tl.minimum(_BAND, tl.cdiv(tokens, BLOCK_M) - band * _BAND)
    token = (band * _BAND + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = place // height * BLOCK_N + tl.arange(0, BLOCK_N)

    # Ragged rows and columns read the last real one, which spares the loop its masks.
    row = column if N % BLOCK_N == 0 else tl.minimum(column, N - 1)
    PERIOD: tl.constexpr = 1 if LAYOUT.scale_rows % BLOCK_N == 0 else None
    total = gemm_tile(x, x_scales, tl.minimum(token, tokens - 1), values, scales, extras, row, LAYOUT, BLOCK_K, PERIOD)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[None, :]
    target = out + token.to(tl.int64)[:, None] * N + column[None, :]
    tl.store(target, total, (token < tokens)[:, None] & (column < N)[None, :])
