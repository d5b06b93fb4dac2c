"""The routed experts of many tokens take two grouped GEMMs.

A *pair* is one token's use of one expert. Pairs are grouped by expert, go through both GEMMs as one ragged
batch, and are summed back by token.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.activation import activate_tile, activation_constants
from snugllm.kernels.codecs.loads import within_by_eights
from snugllm.kernels.codecs.matrix import entry_of
from snugllm.kernels.experts.route import find_slot
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, Tile, power_of_two, present, size_class, switches
from snugllm.kernels.matmul.gemm import GemmOperands, gemm_tile, hold_rows
from snugllm.kernels.overlap import await_earlier, let_next_start, take_turn
from snugllm.spec.activation import SILU
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.experts.fused import FusedExperts


class _Grouping(NamedTuple):
    order: Tensor  # [pairs], by expert
    groups: Tensor  # [2, experts]: where each expert's pairs start in `order`, and their count


def launch_grouped_gemms(layer: "FusedExperts", out: Tensor, launcher: Launcher) -> None:
    grouping = _launch_grouping(layer, launcher)
    activations = _launch_gemm(layer, layer.x, grouping, launcher, gated=True)
    results = _launch_gemm(layer, activations, grouping, launcher, gated=False)
    tokens, top_k = layer.routing.experts.shape
    hidden = layer.down.layout.rows
    launcher(
        Launch(
            _sum_pairs,
            grid=lambda tile: (tokens, ceil_div(hidden, tile["BLOCK"])),
            args={
                "out": out,
                "results": results,
                "experts": layer.routing.experts,
                "weights": layer.routing.weights,
                "slot_of": layer.slot_of,
                "shared": layer.shared,
            },
            constants={"HIDDEN": hidden, "TOP_K": top_k},
            tiles=[{"BLOCK": 256, "num_warps": 1}],
        )
    )


def _launch_grouping(layer: "FusedExperts", launcher: Launcher) -> _Grouping:
    tokens, top_k = layer.routing.experts.shape
    experts = len(layer.slot_of)
    order = layer.slot_of.new_empty(tokens * top_k)
    groups = layer.slot_of.new_empty(2, experts)
    block = power_of_two(size_class(tokens) * top_k // 2, least=128, most=4096)
    launcher(
        Launch(
            _group_pairs,
            grid=lambda _: (experts,),
            args={
                "order": order,
                "groups": groups,
                "experts": layer.routing.experts,
                "slot_of": layer.slot_of,
                "tokens": tokens,
            },
            constants={"TOP_K": top_k},
            tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 128, most=16)}],
            size_class=size_class(tokens),
        )
    )
    return _Grouping(order=order, groups=groups)


def _launch_gemm(layer: "FusedExperts", x: Tensor, grouping: _Grouping, launcher: Launcher, *, gated: bool) -> Tensor:
    """Launch the `gated` GEMM, which is that of the gate and up projections, or else that of the down projection."""
    tokens, top_k = layer.routing.experts.shape
    pairs = tokens * top_k
    experts = len(layer.slot_of)
    share = top_k / experts
    matrix = layer.gate_up if gated else layer.down
    width = matrix.layout.rows // 2 if gated else matrix.layout.rows
    out = x.new_empty(pairs, width)
    operands = GemmOperands.prepare(x, matrix, launcher, mean_tokens=size_class(tokens) * share)
    constants = {
        "LAYOUT": matrix.layout,
        "TOP_K": top_k,
        "GATED": gated,
        "EXPERTS": experts,
        "BLOCK_EXPERTS": power_of_two(experts),
        **switches(ON_LEFT=operands.on_left),
    }
    if gated:
        constants.update(activation_constants(layer.activation))

    def grid(tile: Tile) -> tuple[int]:
        # Each slot in use may end in one partial block.
        blocks = min(pairs, pairs // tile["BLOCK_M"] + len(matrix.values))
        return (blocks * ceil_div(matrix.layout.rows, tile["BLOCK_N"] * tile["TILES"]),)

    launcher(
        Launch(
            _expert_gemm,
            grid=grid,
            args={
                "out": out,
                **operands.args,
                "order": grouping.order,
                "groups": grouping.groups,
                "slot_of": layer.slot_of,
                **present(bias=layer.gate_up_bias if gated else layer.down_bias),
            },
            constants=constants,
            tiles=_tiles(operands, tokens=size_class(tokens), share=share),
            size_class=size_class(tokens),
            choices=operands.choices(),
        )
    )
    return out


def _tiles(operands: GemmOperands, *, tokens: int, share: float) -> Iterator[Tile]:
    """Return the tiles for experts that each get about this share of the tokens.

    Where a tile takes a single step, finding its pairs would take as long, so a program takes several TILES.
    """
    widest = 256 if tokens > FEW_TOKENS else 64
    for tile in operands.tiles(tokens=tokens * share, widest=widest, is_mean=True):
        tiles = 1
        if tile["BLOCK_K"] >= operands.layout.columns:
            tiles = power_of_two(min(tokens, 1024) // tile["BLOCK_N"])
        yield {**tile, "TILES": tiles}


@triton.jit(do_not_specialize=["tokens"])
def _group_pairs(
    order: tl.tensor,
    groups: tl.tensor,
    experts: tl.tensor,
    slot_of: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """Sort the pairs without atomics: each expert's program counts the pairs before its own, then lists its own.

    Each lane has a run of the list to itself, so lanes wait for each other only between the two loops.
    """
    expert = tl.program_id(0)
    count = tl.num_programs(0)
    take_turn(launch_pdl)
    pairs = tl.where(tl.load(slot_of + expert) < 0, 0, tokens) * TOP_K  # An expert that is elsewhere gets none.
    earlier = tl.zeros((BLOCK,), tl.int32)
    own = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        chosen = tl.load(experts + pair, pair < pairs, count)
        earlier += (chosen < expert).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
    start = tl.sum(earlier)
    cursor = start + tl.cumsum(own, axis=0) - own
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = tl.load(experts + pair, pair < pairs, count) == expert
        tl.store(order + cursor, pair, mine)
        cursor += mine.to(tl.int32)
    tl.store(groups + expert, start)
    tl.store(groups + count + expert, tl.sum(own))


@triton.jit
def _expert_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    slot_of: tl.tensor,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILES: tl.constexpr,
    bias: tl.tensor = None,
    ACTIVATION: tl.constexpr = SILU,
    ON_LEFT: tl.constexpr = False,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes a block of one expert's pairs, and TILES blocks of output columns."""
    ACROSS: tl.constexpr = (LAYOUT.rows + BLOCK_N * TILES - 1) // (BLOCK_N * TILES)
    block = tl.program_id(0) // ACROSS
    first_tile = tl.program_id(0) % ACROSS * TILES
    every = tl.arange(0, BLOCK_EXPERTS)
    await_earlier(launch_pdl and GATED)  # The second GEMM starts only once the first has seen the groups.
    blocks = tl.cdiv(tl.load(groups + EXPERTS + every, every < EXPERTS, 0), BLOCK_M)
    passed = tl.cumsum(blocks, axis=0) <= block
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        await_earlier(launch_pdl and not GATED)
        return
    slot = tl.load(slot_of + expert)
    start = tl.load(groups + expert)
    end = start + tl.load(groups + EXPERTS + expert)
    start += (block - tl.sum(tl.where(passed, blocks, 0))) * BLOCK_M
    values = entry_of(values, slot, LAYOUT.rows * LAYOUT.pitch)
    if scales is not None:
        scales = entry_of(scales, slot, LAYOUT.scales_size)
    if extras is not None:
        extras = entry_of(extras, slot, LAYOUT.extras_size)
    if bias is not None:
        bias = entry_of(bias, slot, LAYOUT.rows)
    DECODES: tl.constexpr = x_scales is None and LAYOUT.codec.needs_decoding
    if BLOCK_M >= 64 and not DECODES:  # noqa: SIM102 (the first is decided at compile time)
        if end - start <= BLOCK_M // 4:  # An expert's last block is often nearly empty.
            _gemm_block(
                out,
                x,
                x_scales,
                values,
                scales,
                extras,
                bias,
                order,
                start,
                end,
                first_tile,
                LAYOUT,
                TOP_K,
                GATED,
                BLOCK_M // 4,
                BLOCK_N,
                BLOCK_K,
                TILES,
                ACTIVATION,
                ON_LEFT,
                launch_pdl,
            )
            return
    _gemm_block(
        out,
        x,
        x_scales,
        values,
        scales,
        extras,
        bias,
        order,
        start,
        end,
        first_tile,
        LAYOUT,
        TOP_K,
        GATED,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        TILES,
        ACTIVATION,
        ON_LEFT,
        launch_pdl,
    )


@triton.jit
def _gemm_block(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    first_tile: tl.tensor,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ON_LEFT: tl.constexpr,
    launch_pdl: tl.constexpr,
) -> None:
    """Multiply one block of pairs. GATED is the first GEMM: it gathers tokens, activates and writes by expert.

    Its tile takes turns between 8 gate rows and 8 up rows, which puts each two in one thread. The second GEMM
    reads by expert and scatters to pairs.
    """
    N: tl.constexpr = LAYOUT.rows // 2 if GATED else LAYOUT.rows
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    TURN: tl.constexpr = 16 if GATED else 1
    PERIOD: tl.constexpr = TURN if LAYOUT.scale_rows % COLUMNS == 0 and N % COLUMNS == 0 else None
    row = start + tl.arange(0, BLOCK_M)
    # Ragged rows and columns read the last real one, which spares the loop its masks.
    real_row = tl.minimum(row, end - 1)
    pair = tl.load(order + real_row)
    token = pair // TOP_K if GATED else real_row
    used = row < end if ON_LEFT else None
    index = tl.arange(0, BLOCK_N)
    await_earlier(launch_pdl and not GATED)
    held = hold_rows(x, token, LAYOUT, BLOCK_K) if LAYOUT.columns <= BLOCK_K and x_scales is not None else None
    for tile in range(TILES):
        first_column = (first_tile + tile) * COLUMNS
        matrix_row = first_column + (index // 16 * 8 + index % 8 if GATED else index)
        matrix_row = within_by_eights(matrix_row, N, COLUMNS * TILES)
        if GATED:
            matrix_row += index // 8 % 2 * N
        total = gemm_tile(
            x,
            x_scales,
            token,
            values,
            scales,
            extras,
            matrix_row,
            LAYOUT,
            BLOCK_K,
            PERIOD,
            held,
            ON_LEFT=ON_LEFT,
            used=used,
        )
        if tile == TILES - 1:
            let_next_start(launch_pdl)
        if bias is not None:
            total += tl.load(bias + matrix_row).to(tl.float32)[None, :]
        if GATED:
            gate, up = total.reshape(BLOCK_M, COLUMNS // 8, 2, 8).permute(0, 1, 3, 2).split()
            total = activate_tile(gate, up, ACTIVATION).reshape(BLOCK_M, COLUMNS)
        column = first_column + tl.arange(0, COLUMNS)
        target = out + (row if GATED else pair).to(tl.int64)[:, None] * N + column[None, :]
        tl.store(target, total, (row < end)[:, None] & (column < N)[None, :])


@triton.jit
def _sum_pairs(
    out: tl.tensor,
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slot_of: tl.tensor,
    shared: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    take_turn(launch_pdl)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        computed = find_slot(slot_of, tl.load(experts + pair)) >= 0
        result = tl.load(results + pair * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        total += tl.where(computed, tl.load(weights + pair) * result, 0.0)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
