"""With warp-group instructions, MXFP4 weights are multiplied *on the left*, from the registers that decode them.

In those instructions, four threads take turns at a row's pairs of columns. A thread decodes fastest if it has a run of
neighbouring weights, with one load and one scale. A sum does not depend on its order, so each thread keeps its run, and
the inputs are *dealt* to match: in each 64 columns, the four runs of 16 take turns with a pair each.
"""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.matrix import Layout
from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.overlap import wait_then_yield
from snugllm.kernels.target import compiles_to_ptx
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import ceil_div

DEALT = tl.constexpr(64)
"""Columns are dealt this many at a time."""


def can_go_left(x: Tensor, layout: Layout, gpu: Gpu) -> bool:
    has_whole_deals = layout.columns % DEALT.value == 0
    return gpu.has_warp_group_matmuls and layout.codec.gains_on_left and x.itemsize == 2 and has_whole_deals


def deal_inputs(x: Tensor, launcher: Launcher) -> Tensor:
    out = x.new_empty(x.shape)
    deals = x.numel() // DEALT.value
    launcher(
        Launch(
            _deal_inputs,
            grid=lambda tile: (ceil_div(deals, tile["BLOCK"]),),
            args={"out": out, "x": x, "deals": deals},
            constants={},
            tiles=[{"BLOCK": 64, "num_warps": 4}],
        )
    )
    return out


@triton.jit
def deal(tile: tl.tensor) -> tl.tensor:
    """Return a tile with its columns dealt."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    runs = tile.reshape(ROWS, COLUMNS // DEALT, 4, DEALT // 8, 2)
    return runs.permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)


@triton.jit
def finished(total: tl.tensor) -> tl.tensor:
    """Wait for the matmul that gives `total`.

    Triton would let it run on while the next weights are decoded, and leave it to the assembler to keep those out of
    the registers that it still reads. With some tiles, that gives wrong sums. Any use of the result prevents it.
    """
    if compiles_to_ptx():
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit(do_not_specialize=["deals"])
def _deal_inputs(
    out: tl.tensor, x: tl.tensor, deals: int, BLOCK: tl.constexpr, launch_pdl: tl.constexpr = False
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    places = rows * DEALT + tl.arange(0, DEALT)[None, :]
    wait_then_yield(launch_pdl)
    tl.store(out + places, deal(tl.load(x + places, rows < deals)), rows < deals)
