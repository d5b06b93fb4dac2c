"""Gated attention multiplies what a head attends to by the sigmoid of a gate."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div


@dataclass
class GateHeads(Operation[Tensor]):
    """Gate the attended values in place. A step of nothing but decodes leaves this to `DecodeAttention`."""

    into: Tensor  # [tokens, heads, head_dim]
    gates: Tensor  # [tokens, rows, head_dim]
    # A head's gate is the last of its rows. Where the queries' projection gives it, a query is first.
    rows_each: int = 2

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        gates = self.gates[:, self.rows_each - 1 : self.rows_each * out.shape[1] : self.rows_each]
        out.copy_(gates.float().sigmoid().mul_(out))

    def reference_scratch(self) -> int:
        return 3 * 4 * self.into.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, head_dim = out.shape
        launcher(
            Launch(
                _gate_heads,
                grid=lambda tile: (tokens, ceil_div(heads * head_dim, tile["BLOCK"])),
                args={"out": out, "gates": self.gates},
                constants={
                    "HEADS": heads,
                    "HEAD_DIM": head_dim,
                    "ROWS": self.gates.shape[1],
                    "ROWS_EACH": self.rows_each,
                },
                tiles=[{"BLOCK": 2048, "num_warps": 4}],
            )
        )


@triton.jit
def load_gates(
    gates: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    mask: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS_EACH: tl.constexpr = 2,
) -> tl.tensor:
    return tl.load(gates + (token * ROWS + ROWS_EACH * (head + 1) - 1) * WIDTH + dim, mask=mask, other=0.0)


@triton.jit
def _gate_heads(
    out: tl.tensor,
    gates: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    ROWS_EACH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HEADS * HEAD_DIM
    attended = out + token * (HEADS * HEAD_DIM) + column
    take_turn(launch_pdl)
    gate = load_gates(gates, token, column // HEAD_DIM, column % HEAD_DIM, inside, ROWS, HEAD_DIM, ROWS_EACH)
    tl.store(attended, tl.load(attended, inside, 0.0).to(tl.float32) * tl.sigmoid(gate.to(tl.float32)), inside)
