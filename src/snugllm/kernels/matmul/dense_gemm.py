"""This is the dense GEMM. Where its tiles are too few to fill the GPU, programs also split the columns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import within
from snugllm.kernels.launch import SOME_TOKENS, Launch, Launcher, Tile, power_of_two, size_class
from snugllm.kernels.matmul.gemm import GemmOperands, gemm_tile
from snugllm.kernels.overlap import await_earlier, let_next_start, take_turn
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.matmul.linear import Linear

_BAND = tl.constexpr(8)  # blocks of tokens
_SPLIT_UNIT = tl.constexpr(256)  # columns, which are a multiple of every BLOCK_K
_MOST_SPLITS = 8
_NOMINAL_BLOCK = 64  # tokens, and rows
_PROGRAMS_EACH = 2  # that a multiprocessor should get
_MOST_PROGRAMS_EACH = 4


def launch_gemm(linear: "Linear", out: Tensor, launcher: Launcher) -> None:
    tokens = len(out)
    tiled_for = size_class(linear.tiled_tokens(tokens))
    layout = linear.matrix.layout
    operands = GemmOperands.prepare(linear.x, linear.matrix, launcher)
    splits = _split_count(operands, tiled_for, launcher.gpu)
    # Every call takes the same room, so that a smaller step never needs more memory than a larger one.
    partials = out.new_empty(
        _MOST_PROGRAMS_EACH * launcher.gpu.multiprocessors * _NOMINAL_BLOCK**2, dtype=torch.float32
    )

    def grid(tile: Tile) -> tuple[int, int]:
        return ceil_div(tokens, tile["BLOCK_M"]) * ceil_div(layout.rows, tile["BLOCK_N"]), splits

    launcher(
        Launch(
            _dense_gemm,
            grid=grid,
            args={"out": out, **operands.args, "bias": linear.bias, "partials": partials, "tokens": tokens},
            constants={"LAYOUT": layout},
            tiles=_tiles(operands, tiled_for, splits, launcher.gpu),
            size_class=tiled_for,
            choices=operands.choices(),
        )
    )
    if splits > 1:
        launcher(
            Launch(
                _sum_splits,
                grid=lambda tile: (tokens, ceil_div(layout.rows, tile["BLOCK"])),
                args={"out": out, "partials": partials, "bias": linear.bias},
                constants={"WIDTH": layout.rows, "SPLITS": splits},
                tiles=[{"BLOCK": 512, "num_warps": 4}],
            )
        )


def _suits_small_programs(operands: GemmOperands, tokens: int) -> bool:
    """Tell whether a few blocks of tokens each decode or scale the weights. Many small programs hide that best."""
    return operands.layout.codec.needs_decoding and _NOMINAL_BLOCK < tokens <= SOME_TOKENS


def _split_count(operands: GemmOperands, tokens: int, gpu: Gpu) -> int:
    """Return into how many equal runs the columns go. The tile is not chosen yet, so this supposes a usual one."""
    layout = operands.layout
    programs_each = _MOST_PROGRAMS_EACH if _suits_small_programs(operands, tokens) else _PROGRAMS_EACH
    programs = gpu.multiprocessors * programs_each
    tiles = ceil_div(tokens, _NOMINAL_BLOCK) * ceil_div(layout.rows, _NOMINAL_BLOCK)
    most = max(1, min(_MOST_SPLITS, programs // tiles))
    units = ceil_div(layout.columns, _SPLIT_UNIT.value)
    return ceil_div(units, ceil_div(units, most))


def _tiles(operands: GemmOperands, tokens: int, splits: int, gpu: Gpu) -> Iterator[Tile]:
    """Return tiles that are narrow enough to give every multiprocessor work."""
    widest = power_of_two(splits * operands.layout.rows // gpu.multiprocessors + 1, least=16)
    if _suits_small_programs(operands, tokens):
        return operands.tiles(tokens=_NOMINAL_BLOCK // 2, widest=widest)
    if operands.decodes:  # Such programs wait on their decoding, so two must share a multiprocessor.
        return operands.tiles(tokens=tokens, widest=max(16, widest // 2))
    return operands.tiles(tokens=tokens, widest=widest * ceil_div(tokens, 2 * _NOMINAL_BLOCK))


@triton.jit(do_not_specialize=["tokens"])
def _dense_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """Programs go down a band of token blocks before they go across, so that neighbours share both inputs.

    The grid's second axis splits the columns. Several splits go to `partials`, as [splits, tokens, rows].
    """
    N: tl.constexpr = LAYOUT.rows
    band = tl.program_id(0) // (_BAND * tl.cdiv(N, BLOCK_N))
    place = tl.program_id(0) % (_BAND * tl.cdiv(N, BLOCK_N))
    height = tl.minimum(_BAND, tl.cdiv(tokens, BLOCK_M) - band * _BAND)
    token = (band * _BAND + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    depth = tl.cdiv(LAYOUT.columns, tl.num_programs(1) * _SPLIT_UNIT) * _SPLIT_UNIT
    end = tl.minimum((split + 1) * depth, LAYOUT.columns)

    row = within(column, N, BLOCK_N)
    real_token = tl.minimum(token, tokens - 1)
    PERIOD: tl.constexpr = 1 if LAYOUT.scale_rows % BLOCK_N == 0 else None
    await_earlier(launch_pdl)
    total = gemm_tile(
        x, x_scales, real_token, values, scales, extras, row, LAYOUT, BLOCK_K, PERIOD, begin=split * depth, end=end
    )
    let_next_start(launch_pdl)
    places = (split * tokens + token).to(tl.int64)[:, None] * N + column[None, :]
    inside = (token < tokens)[:, None] & (column < N)[None, :]
    if tl.num_programs(1) > 1:
        tl.store(partials + places, total, inside)
        return
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[None, :]
    tl.store(out + places, total, inside)


@triton.jit
def _sum_splits(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0)
    tokens = tl.num_programs(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH).to(tl.float32)
    take_turn(launch_pdl)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + (split * tokens + token) * WIDTH + column, column < WIDTH)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
