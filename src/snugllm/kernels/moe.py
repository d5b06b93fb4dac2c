"""The routed experts of one layer, with no word to the host.

A *pair* is one token's use of one expert. Pairs are grouped by the slot that holds the expert, go through both
products as one ragged batch, and are summed back by token.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.activation import gated_silu
from snugllm.kernels.launch import Launch, Launcher, power_of_two, size_class
from snugllm.kernels.matrix import Matrix, entry_of
from snugllm.kernels.operation import NATIVE, TORCH_ON_CPU, TRITON, Operation
from snugllm.kernels.product import Operands, multiply, product, product_scratch
from snugllm.kernels.route import Routing
from snugllm.spec.plan import Tile


@dataclass
class FusedExperts(Operation[Tensor]):
    """The weighted sum of each token's experts. One that has no slot here adds nothing."""

    x: Tensor  # [tokens, hidden]
    routing: Routing
    slot_of: Tensor  # [experts] int32; -1 for an expert that is elsewhere
    gate_up: Matrix  # a stack of [2 * width, hidden], by slot
    down: Matrix  # and of [hidden, width]
    shared: Tensor | None = None  # [tokens, hidden], added to the sum
    into: Tensor | None = None  # It may be `shared` itself. Either may be float32, which is then not rounded.

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        return torch.empty_like(self.x) if self.into is None else self.into

    def reference(self, out: Tensor) -> None:
        slots = self.slot_of[self.routing.experts]
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, ranks = torch.where(slots == slot)
            hidden = gated_silu(product(self.x[tokens], self.gate_up[slot]))
            result = product(hidden, self.down[slot]).mul_(self.routing.weights[tokens, ranks, None])
            total.index_add_(0, tokens, result)
        out.copy_(total if self.shared is None else total.add_(self.shared))

    def reference_scratch(self) -> int:
        (tokens, hidden), width = self.x.shape, self.down.layout.columns
        held = 4 * tokens * (3 * hidden + width) + 64 * self.routing.experts.numel()
        return held + max(product_scratch(tokens, self.gate_up), product_scratch(tokens, self.down))

    def native(self, out: Tensor) -> None:
        experts, weights = self.routing
        inputs = (self.x, self.shared, experts, self.slot_of, weights, self.gate_up, self.down, *experts.shape)
        native.call("fused_experts", out, *inputs, *native.scratch(self.native_scratch()))

    def native_scratch(self) -> int:
        tokens, top_k = self.routing.experts.shape
        return native.experts_scratch(tokens, top_k, self.gate_up.layout, self.down.layout)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, top_k), slots = self.routing.experts.shape, len(self.down.values)
        hidden, width = self.down.layout.rows, self.down.layout.columns
        if slots == 0:
            out.zero_() if self.shared is None else out.copy_(self.shared)
            return
        order = self.slot_of.new_empty(tokens * top_k)  # pairs, by slot
        bounds = self.slot_of.new_empty(slots + 1)  # where each slot's pairs start in `order`
        launcher(
            Launch(
                _group_pairs,
                grid=lambda _: (slots,),
                args=(order, bounds, self.routing.experts, self.slot_of, tokens * top_k),
                constants={},
                tiles=[{"BLOCK": 256, "num_warps": 4} if tokens <= 64 else {"BLOCK": 4096, "num_warps": 16}],
                size_class=size_class(tokens),
            )
        )
        activations = self.x.new_empty(tokens * top_k, width)  # by slot
        results = self.x.new_empty(tokens * top_k, hidden)  # by token
        self._product(activations, self.x, self.gate_up, (order, bounds), launcher)
        self._product(results, activations, self.down, (order, bounds), launcher)
        launcher(
            Launch(
                _sum_pairs,
                grid=lambda tile: (tokens, triton.cdiv(hidden, tile["BLOCK"])),
                args=(out, results, *self.routing, self.slot_of, self.shared),
                constants={"HIDDEN": hidden, "TOP_K": top_k},
                tiles=[{"BLOCK": 512, "num_warps": 2}],
            )
        )

    def _product(
        self, out: Tensor, x: Tensor, matrix: Matrix, grouping: tuple[Tensor, Tensor], launcher: Launcher
    ) -> None:
        (tokens, top_k), slots, layout = self.routing.experts.shape, len(matrix.values), matrix.layout
        operands = Operands.prepare(x, matrix, launcher)
        pairs_per_expert = size_class(tokens) * top_k / len(self.slot_of)

        def grid(tile: Tile) -> tuple[int]:
            # Each slot in use may end in one partial block.
            blocks = min(len(out), len(out) // tile["BLOCK_M"] + slots)
            return (blocks * triton.cdiv(layout.rows, tile["BLOCK_N"]),)

        launcher(
            Launch(
                _expert_product,
                grid,
                args=(out, *operands, *grouping),
                constants={
                    "LAYOUT": layout,
                    "TOP_K": top_k,
                    "GATED": matrix is self.gate_up,
                    "SLOTS": slots,
                    "BLOCK_SLOTS": power_of_two(slots),
                },
                tiles=operands.tiles(layout, pairs_per_expert, widest=128 if size_class(tokens) > 4 else 64),
                size_class=size_class(tokens),
            )
        )


@triton.jit
def _slots_of(pair: tl.tensor, pairs: int, experts: tl.tensor, slot_of: tl.tensor) -> tl.tensor:
    return tl.load(slot_of + tl.load(experts + pair, pair < pairs, 0), pair < pairs, -1)


@triton.jit(do_not_specialize=["pairs"])
def _group_pairs(
    order: tl.tensor,
    bounds: tl.tensor,
    experts: tl.tensor,
    slot_of: tl.tensor,
    pairs: int,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort without atomics: each slot's program counts the pairs before its own, then lists its own."""
    slot = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        slots = _slots_of(first + tl.arange(0, BLOCK), pairs, experts, slot_of)
        earlier += ((slots >= 0) & (slots < slot)).to(tl.int32)
    cursor = tl.sum(earlier)
    tl.store(bounds + slot, cursor)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (_slots_of(pair, pairs, experts, slot_of) == slot).to(tl.int32)
        tl.store(order + cursor + tl.cumsum(mine, axis=0) - 1, pair, mine == 1)
        cursor += tl.sum(mine)
    if slot == tl.num_programs(0) - 1:
        tl.store(bounds + slot + 1, cursor)


@triton.jit
def _expert_product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    LAYOUT: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes a block of one slot's pairs, and a block of output columns.

    GATED is the first product: it gathers tokens, applies the activation and writes by slot. Half of its tile is
    from the gate and half from the up projection. The second reads by slot and scatters to pairs.
    """
    N: tl.constexpr = LAYOUT.rows // 2 if GATED else LAYOUT.rows
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    block = tl.program_id(0) // tl.cdiv(N, COLUMNS)
    first_column = tl.program_id(0) % tl.cdiv(N, COLUMNS) * COLUMNS

    slots = tl.arange(0, BLOCK_SLOTS)
    starts = tl.load(bounds + slots, slots < SLOTS, 0)
    blocks = tl.cdiv(tl.load(bounds + slots + 1, slots < SLOTS, 0) - starts, BLOCK_M)
    passed = tl.cumsum(blocks, axis=0) <= block
    slot = tl.sum(passed.to(tl.int32))
    if slot >= SLOTS:
        return
    end = tl.load(bounds + slot + 1)
    row = tl.load(bounds + slot) + (block - tl.sum(tl.where(passed, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)

    # Ragged rows and columns read the last real one, which spares the loop its masks.
    real_row = tl.minimum(row, end - 1)
    pair = tl.load(order + real_row)
    matrix_row = first_column + tl.arange(0, BLOCK_N) % COLUMNS
    if N % COLUMNS != 0:
        matrix_row = tl.minimum(matrix_row, N - 1)
    matrix_row += tl.arange(0, BLOCK_N) // COLUMNS * N
    values += slot.to(tl.int64) * (LAYOUT.rows * LAYOUT.pitch)
    if scales is not None:
        scales = entry_of(scales, slot, LAYOUT)
    if zeros is not None:
        zeros = entry_of(zeros, slot, LAYOUT)
    token = pair // TOP_K if GATED else real_row
    total = multiply(x, x_scales, token, values, scales, zeros, matrix_row, LAYOUT, BLOCK_K)
    if GATED:
        gate, up = total.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1).split()
        total = gate * tl.sigmoid(gate) * up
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
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        computed = tl.load(slot_of + tl.load(experts + pair)) >= 0
        result = tl.load(results + pair * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        total += tl.where(computed, tl.load(weights + pair) * result, 0.0)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
