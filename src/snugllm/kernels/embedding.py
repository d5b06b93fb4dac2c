"""This looks tokens up in a quantised table, which stays packed."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import wait_then_yield
from snugllm.spec.sizes import ceil_div

_TOKENS_AT_ONCE = 64


@dataclass
class Embed(Operation[Tensor]):
    """The result is the table's row for each token, decoded."""

    tokens: Tensor  # [tokens] int32
    table: Matrix
    dtype: torch.dtype

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return self.tokens.new_empty(len(self.tokens), self.table.layout.columns, dtype=self.dtype)

    def reference(self, out: Tensor) -> None:
        for first in range(0, len(out), _TOKENS_AT_ONCE):
            own = slice(first, first + _TOKENS_AT_ONCE)
            out[own] = self.table.select(self.tokens[own]).decoded()

    def reference_scratch(self) -> int:
        """The chosen rows are smaller than what decoding them takes."""
        return 2 * self.table.decoding_scratch(min(len(self.tokens), _TOKENS_AT_ONCE))

    @property
    def suits_native(self) -> bool:
        return native.can_decode(self.table)

    def native(self, out: Tensor) -> None:
        native.call("embed", out=out, rows=self.tokens, table=self.table, tokens=len(out))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, columns = out.shape
        launcher(
            Launch(
                _embed_tokens,
                grid=lambda tile: (tokens, ceil_div(columns, tile["BLOCK_K"])),
                args={
                    "out": out,
                    "tokens": self.tokens,
                    "values": readable(self.table.values, launcher.gpu),
                    "scales": self.table.scales,
                    "extras": self.table.extras,
                },
                constants={"LAYOUT": self.table.layout},
                tiles=[{"BLOCK_K": power_of_two(columns, least=32, most=1024), "num_warps": 2}],
            )
        )


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _embed_tokens(
    out: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_K
    wait_then_yield(launch_pdl)  # Kernels that start early read the tables that the one ahead writes.
    row = tl.load(tokens + place + tl.arange(0, 1))
    weights = LAYOUT.codec.decode_tile(values, scales, extras, row, first, out.dtype.element_ty, LAYOUT, BLOCK_K)
    column = first + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + place * LAYOUT.columns + column, weights, column < LAYOUT.columns)
