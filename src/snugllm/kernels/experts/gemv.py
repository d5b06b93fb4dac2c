"""The routed experts of a few tokens take two GEMVs. Pairs are not grouped, and each reads its own expert."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.activation import activate_tile, activation_constants
from snugllm.kernels.experts.route import find_slot
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, power_of_two, present
from snugllm.kernels.matmul.gemv import (
    gemv_args,
    gemv_rows,
    has_gemv,
    lane_matrices,
    sum_lanes,
)
from snugllm.kernels.matmul.gemv_tiles import gemv_choices, gemv_tiles
from snugllm.kernels.overlap import let_next_start, wait_then_yield
from snugllm.spec.activation import SILU
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.experts.fused import FusedExperts

_MANY_WEIGHTS = 300_000_000  # that one token reads


def suits_gemvs(layer: "FusedExperts") -> bool:
    """Tell whether GEMVs are faster than grouped GEMMs.

    They start sooner, but arithmetic binds them where weights are packed, and that tells in the largest layers.
    """
    tokens, top_k = layer.routing.experts.shape
    matrices = (layer.gate_up, layer.down)
    if tokens > FEW_TOKENS or not all(has_gemv(matrix) for matrix in matrices):
        return False
    layouts = [matrix.layout for matrix in matrices]
    is_packed = all(layout.codec.weights_per_element > 1 and layout.codec.decodes_cheaply for layout in layouts)
    return not is_packed or top_k * sum(layout.rows * layout.columns for layout in layouts) < _MANY_WEIGHTS


def launch_gemvs(layer: "FusedExperts", out: Tensor, launcher: Launcher) -> None:
    tokens, top_k = layer.routing.experts.shape
    hidden = layer.down.layout.rows
    width = layer.down.layout.columns
    activations = layer.x.new_empty(tokens * top_k, width)
    launcher(
        Launch(
            _gate_up_gemv,
            grid=lambda tile: (tokens * top_k * ceil_div(width, tile["BLOCK_N"]),),
            args={
                "activations": activations,
                "x": layer.x,
                **gemv_args(layer.gate_up, launcher.gpu),
                "experts": layer.routing.experts,
                "slot_of": layer.slot_of,
                **present(bias=layer.gate_up_bias),
            },
            constants={"LAYOUT": layer.gate_up.layout, "TOP_K": top_k, **activation_constants(layer.activation)},
            tiles=gemv_tiles(layer.gate_up, rows_per_output=2),
            size_class=FEW_TOKENS,
            choices=gemv_choices(layer.gate_up),
        )
    )
    launcher(
        Launch(
            _down_gemv,
            grid=lambda tile: (ceil_div(hidden, tile["BLOCK_N"]), tokens),
            args={
                "out": out,
                "activations": activations,
                **gemv_args(layer.down, launcher.gpu),
                "experts": layer.routing.experts,
                "weights": layer.routing.weights,
                "slot_of": layer.slot_of,
                "shared": layer.shared,
                **present(bias=layer.down_bias),
            },
            constants={"LAYOUT": layer.down.layout, "TOP_K": top_k, "BLOCK_TOP": power_of_two(top_k)},
            tiles=gemv_tiles(layer.down, matrices=power_of_two(top_k)),
            size_class=FEW_TOKENS,
            choices=gemv_choices(layer.down),
        )
    )


@triton.jit
def _gate_up_gemv(
    activations: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    slot_of: tl.tensor,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    extras: tl.tensor = None,
    bias: tl.tensor = None,
    ACTIVATION: tl.constexpr = SILU,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes some of one pair's activations, each from a gate row and an up row."""
    WIDTH: tl.constexpr = LAYOUT.rows // 2
    pair = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK_N)
    first = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_N) * BLOCK_N
    wait_then_yield(launch_pdl)  # In this order, because the second GEMV reads the routing before it waits.
    slot = find_slot(slot_of, tl.load(experts + pair))
    if slot < 0:
        return
    column = first + tl.arange(0, BLOCK_N)
    if bias is not None:
        gate_bias = tl.load(bias + slot * LAYOUT.rows + column, column < WIDTH, 0.0)
        up_bias = tl.load(bias + slot * LAYOUT.rows + WIDTH + column, column < WIDTH, 0.0)
    lanes = lane_matrices(LAYOUT, 1, BLOCK_N, BLOCK_K)
    inputs = x + pair // TOP_K * LAYOUT.columns + lanes
    runs = (first, WIDTH + first)
    gates, ups = gemv_rows(inputs, values, scales, extras, slot + lanes, runs, LAYOUT, 1, BLOCK_N, BLOCK_K, WAITS=False)
    both = sum_lanes(tl.join(gates, ups).reshape(gates.shape[0], 2 * gates.shape[1]), 2 * BLOCK_N)
    gate, up = both.reshape(BLOCK_N, 2).split()
    if bias is not None:
        gate += gate_bias.to(tl.float32)
        up += up_bias.to(tl.float32)
    tl.store(activations + pair * WIDTH + column, activate_tile(gate, up, ACTIVATION), column < WIDTH)


@triton.jit
def _down_gemv(
    out: tl.tensor,
    activations: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slot_of: tl.tensor,
    shared: tl.tensor,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    extras: tl.tensor = None,
    bias: tl.tensor = None,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes some of one token's outputs, from the same rows of all its experts."""
    let_next_start(launch_pdl)
    first = tl.program_id(0) * BLOCK_N
    token = tl.program_id(1)
    column = first + tl.arange(0, BLOCK_N)
    rank = lane_matrices(LAYOUT, BLOCK_TOP, BLOCK_N, BLOCK_K)
    pair = token * TOP_K + tl.minimum(rank, TOP_K - 1)
    slot = find_slot(slot_of, tl.load(experts + pair))
    weight = tl.load(weights + pair)
    is_computed = (slot >= 0) & (rank < TOP_K)
    slot = tl.maximum(slot, 0)  # An expert that is elsewhere reads slot 0, which spares the loads their masks.
    inputs = activations + pair * LAYOUT.columns
    if bias is not None:
        biases = _load_biases(bias, experts, weights, slot_of, token, column, LAYOUT.rows, TOP_K)
    (sums,) = gemv_rows(inputs, values, scales, extras, slot, (first,), LAYOUT, BLOCK_TOP, BLOCK_N, BLOCK_K, launch_pdl)
    total = sum_lanes(tl.where(is_computed[:, None], weight[:, None] * sums, 0.0), BLOCK_N)
    if bias is not None:
        for index in tl.static_range(TOP_K):
            total += biases[index][0] * biases[index][1].to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * LAYOUT.rows + column, column < LAYOUT.rows, 0.0).to(tl.float32)
    tl.store(out + token * LAYOUT.rows + column, total, column < LAYOUT.rows)


@triton.jit
def _load_biases(
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slot_of: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    """Return the weight and the bias of each of a token's experts. Adding them up here would delay the rows' loads."""
    biases = tl.tuple([])
    for rank in tl.static_range(TOP_K):
        slot = find_slot(slot_of, tl.load(experts + token * TOP_K + rank))
        weight = tl.load(weights + token * TOP_K + rank, slot >= 0, 0.0)
        own = tl.load(bias + slot * HIDDEN + column, (slot >= 0) & (column < HIDDEN), 0.0)
        biases += (tl.tuple([weight, own]),)
    return biases
