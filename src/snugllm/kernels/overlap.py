"""Programmatic dependent launch (PDL) lets a kernel start before the one ahead of it has ended.

A kernel opts in with the parameter `launch_pdl`, which is also Triton's option of that name. The planner sets it
where the GPU has the feature. Until it has waited, such a kernel writes nothing, and reads only what no kernel of
the layers writes: weights, the step's inputs, and the tables that `Program.begin` makes of those. Its first program
must wait, since later kernels wait only for it. Routed experts and their tables are written by the expert cache, so
their kernels read them only once one of them has waited.

Programs that start early are packed onto whichever multiprocessors have room. Kernels with few long programs, which
are attention and the tiled matmuls, then take up to twice as long. So they must not start while the GPU is full: the
last large kernel before them lets the next start only when it is nearly done, or a small one between them waits first.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def let_next_start(launch_pdl: tl.constexpr) -> None:
    """Allow the next kernel to start."""
    if launch_pdl:
        gdc_launch_dependents()


@triton.jit
def await_earlier(launch_pdl: tl.constexpr) -> None:
    """Wait until the kernel ahead has ended, and its writes can be read."""
    if launch_pdl:
        gdc_wait()


@triton.jit
def take_turn(launch_pdl: tl.constexpr) -> None:
    """Allow the next kernel to start, and then wait for the one ahead.

    In this order, a run of small kernels all start at once, and the matmul behind them fetches its weights meanwhile.
    """
    let_next_start(launch_pdl)
    await_earlier(launch_pdl)


@triton.jit
def wait_then_yield(launch_pdl: tl.constexpr) -> None:
    """Wait for the kernel ahead, and only then allow the next to start, which so finds the GPU nearly empty."""
    await_earlier(launch_pdl)
    let_next_start(launch_pdl)
