"""A soft cap squeezes logits smoothly into a range around 0."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div


@dataclass
class SoftCap(Operation[Tensor]):
    """Replace each logit by cap * tanh(logit / cap)."""

    into: Tensor  # [rows, vocabulary] float32
    cap: float

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        out.div_(self.cap).tanh_().mul_(self.cap)

    def reference_scratch(self) -> int:
        return 64

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        rows, width = out.shape
        launcher(
            Launch(
                _soft_cap,
                grid=lambda tile: (rows, ceil_div(width, tile["BLOCK"])),
                args={"logits": out, "cap": float(self.cap)},
                constants={"WIDTH": width},
                tiles=[{"BLOCK": 2048, "num_warps": 4}],
            )
        )


@triton.jit
def capped(x: tl.tensor, cap: float) -> tl.tensor:
    """Return `cap * tanh(x / cap)`."""
    x /= cap
    # Near 0, subtracting 1 would lose digits, and tanh's series needs few terms.
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return cap * tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _soft_cap(
    logits: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr = False
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns
    take_turn(launch_pdl)
    tl.store(own, capped(tl.load(own, columns < WIDTH, 0.0), cap), columns < WIDTH)
