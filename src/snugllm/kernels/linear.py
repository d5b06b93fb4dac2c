"""A dense product with an unquantised matrix: cuBLAS on the GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.operation import TORCH_ON_CPU, Backend, Operation

_FEW_TOKENS = 4
_WIDENED_ELEMENTS = 2**20


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32.

    Most CPUs multiply 16-bit floats slowly, so the matrix is widened a block at a time. With few tokens
    the time goes to reading the matrix, and widening would only add to it.
    """
    if weight.dtype == torch.float32 or len(x) <= _FEW_TOKENS:
        return (x.to(weight.dtype) @ weight.T).float()
    x = x.float()
    out = x.new_empty(len(x), len(weight))
    rows = max(1, _WIDENED_ELEMENTS // weight.shape[1])
    for block, columns in zip(weight.split(rows), out.split(rows, dim=1), strict=True):
        torch.mm(x, block.float().T, out=columns)
    return out


def product_scratch(tokens: int, rows: int, columns: int) -> int:
    """What `product` holds at once, its result included."""
    return 4 * (tokens * (columns + 2 * rows) + max(_WIDENED_ELEMENTS, columns))


CUBLAS = Backend(
    "cublas",
    covers=lambda _, gpu: gpu is not None,
    run=lambda op, out, _: op.cublas(out),
    scratch=lambda _: 0,  # Its one workspace lasts as long as the process, and is an allowance in the ledger.
)


@dataclass
class Linear(Operation[Tensor]):
    x: Tensor  # [tokens, columns]
    weight: Tensor  # [rows, columns]
    bias: Tensor | None = None
    into: Tensor | None = None  # [tokens, rows]; without a bias it may be float32, and is then not rounded

    backends = (CUBLAS, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return self.x.new_empty(len(self.x), len(self.weight)) if self.into is None else self.into

    def reference(self, out: Tensor) -> None:
        result = product(self.x, self.weight)
        out.copy_(result if self.bias is None else result.add_(self.bias))

    def reference_scratch(self) -> int:
        return product_scratch(len(self.x), *self.weight.shape)

    def cublas(self, out: Tensor) -> None:
        if self.bias is not None:
            torch.addmm(self.bias, self.x, self.weight.T, out=out)
        elif out.dtype == self.x.dtype:
            torch.mm(self.x, self.weight.T, out=out)
        else:
            torch.mm(self.x, self.weight.T, out_dtype=out.dtype, out=out)
