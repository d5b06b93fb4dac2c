"""The routed experts of a few tokens take two GEMVs. Pairs are not grouped, and each reads its own expert.

Neighbouring programs take the same rows for different pairs. So an expert that several tokens chose, as a row's drafts
often do, leaves memory once and is then found in the L2 cache.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.activation import activate_tile, activation_constants
from snugllm.kernels.experts.route import find_slot
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, power_of_two, present
from snugllm.kernels.matmul.gemv import (
    fetch_rows,
    gemv_args,
    gemv_rows,
    has_gemv,
    lane_matrices,
    multiply_rows,
    sum_lanes,
)
from snugllm.kernels.matmul.gemv_tiles import gemv_choices, gemv_tiles
from snugllm.kernels.overlap import await_earlier, let_next_start, wait_then_yield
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
    pairs = tokens * top_k
    neighbours = pairs if tokens > 1 else 1  # One token's experts all differ, and are faster to read one by one.
    activations = layer.x.new_empty(pairs, width)
    launcher(
        Launch(
            _gate_up_gemv,
            grid=lambda tile: (neighbours, ceil_div(width, tile["BLOCK_N"]), pairs // neighbours),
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
            grid=lambda tile: (tokens, ceil_div(hidden, tile["BLOCK_N"])),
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
            constants={"LAYOUT": layer.down.layout, "TOP_K": top_k, "BLOCK_TOP": _side_by_side(top_k)},
            tiles=gemv_tiles(layer.down, matrices=_side_by_side(top_k)),
            size_class=FEW_TOKENS,
            choices=gemv_choices(layer.down),
        )
    )


def _side_by_side(top_k: int) -> int:
    """Return how many of a token's experts have lanes of their own in the down GEMV.

    A shared expert may follow 4 or 8 routed ones. It is then read apart, since half of the lanes would else be idle.
    """
    return top_k - 1 if top_k > 4 and power_of_two(top_k - 1) == top_k - 1 else power_of_two(top_k)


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
    pair = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    first = tl.program_id(1) * BLOCK_N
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
    token = tl.program_id(0)
    first = tl.program_id(1) * BLOCK_N
    column = first + tl.arange(0, BLOCK_N)
    routing = (experts + token * TOP_K, weights + token * TOP_K, slot_of)
    activations += token * TOP_K * LAYOUT.columns
    if bias is not None:  # After the rows, these loads would cost enough registers to lose a resident program.
        bias_weights, biases = _fetch_biases(bias, routing, column, LAYOUT.rows, TOP_K, BLOCK_TOP)
    LEADING: tl.constexpr = min(TOP_K, BLOCK_TOP)
    leading = _fetch_experts(values, scales, extras, routing, first, 0, LEADING, LAYOUT, BLOCK_TOP, BLOCK_N, BLOCK_K)
    if TOP_K > BLOCK_TOP:
        last = _fetch_experts(values, scales, extras, routing, first, BLOCK_TOP, 1, LAYOUT, 1, BLOCK_N, BLOCK_K)

    await_earlier(launch_pdl)
    total = sum_lanes(_multiply_experts(activations, leading, LAYOUT, BLOCK_K), BLOCK_N)
    if TOP_K > BLOCK_TOP:
        total += sum_lanes(_multiply_experts(activations, last, LAYOUT, BLOCK_K), BLOCK_N)
    if bias is not None:
        total += tl.sum(bias_weights * biases.to(tl.float32), axis=0)
    if shared is not None:
        total += tl.load(shared + token * LAYOUT.rows + column, column < LAYOUT.rows, 0.0).to(tl.float32)
    tl.store(out + token * LAYOUT.rows + column, total, column < LAYOUT.rows)


@triton.jit
def _fetch_experts(
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    routing: tl.tuple,
    first_row: tl.tensor,
    FIRST_RANK: tl.constexpr,
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """Ask for some rows of COUNT of a token's experts. The result is for `_multiply_experts`."""
    experts, weights, slot_of = routing
    matrix = lane_matrices(LAYOUT, MATRICES, BLOCK_N, BLOCK_K)
    rank = FIRST_RANK + tl.minimum(matrix, COUNT - 1)
    slot = find_slot(slot_of, tl.load(experts + rank))
    weight = tl.load(weights + rank)
    is_computed = (slot >= 0) & (matrix < COUNT)
    slot = tl.maximum(slot, 0)  # An expert that is elsewhere reads slot 0, which spares the loads their masks.
    rows = fetch_rows(values, scales, extras, slot, (first_row,), LAYOUT, MATRICES, BLOCK_N, BLOCK_K)
    return rows, rank, weight, is_computed


@triton.jit
def _multiply_experts(
    activations: tl.tensor, fetched: tl.tuple, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Return those rows times the token's activations and weights, as `sum_lanes` takes them."""
    rows, rank, weight, is_computed = fetched
    (sums,) = multiply_rows(activations + rank * LAYOUT.columns, rows, 1, LAYOUT, BLOCK_K)
    return tl.where(is_computed[:, None], weight[:, None] * sums, 0.0)


@triton.jit
def _fetch_biases(
    bias: tl.tensor,
    routing: tl.tuple,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> tl.tuple:
    """Return the weights of a token's experts and some columns of their biases, with a row for each expert."""
    experts, weights, slot_of = routing
    rank = tl.arange(0, 2 * BLOCK_TOP if TOP_K > BLOCK_TOP else BLOCK_TOP)[:, None]
    slot = find_slot(slot_of, tl.load(experts + rank, rank < TOP_K, -1))
    biases = tl.load(bias + slot * HIDDEN + column[None, :], (slot >= 0) & (column < HIDDEN)[None, :], 0.0)
    return tl.load(weights + rank, slot >= 0, 0.0), biases
