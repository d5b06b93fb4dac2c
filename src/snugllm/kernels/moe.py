"""The routed experts of one layer, with no word to the host.

A *pair* is one token's use of one expert. Pairs are grouped by the slot that holds the expert, go through both
products as one ragged batch, and are summed back by token.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.activation import gated_silu
from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking, size_class
from snugllm.kernels.linear import product, product_scratch
from snugllm.kernels.operation import Operation
from snugllm.kernels.route import Routing
from snugllm.spec.plan import Tile


@dataclass
class FusedExperts(Operation[Tensor]):
    """The weighted sum of each token's experts. One that has no slot here adds nothing."""

    x: Tensor  # [tokens, hidden]
    routing: Routing
    slot_of: Tensor  # [experts] int32; -1 for an expert that is elsewhere
    gate_up: Tensor  # [slots, 2 * width, hidden]
    down: Tensor  # [slots, hidden, width]

    def output(self) -> Tensor:
        return torch.empty_like(self.x)

    def reference(self, out: Tensor) -> None:
        slots = self.slot_of[self.routing.experts]
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for slot in slots[slots >= 0].unique().tolist():
            tokens, ranks = torch.where(slots == slot)
            hidden = gated_silu(product(self.x[tokens], self.gate_up[slot]))
            result = product(hidden, self.down[slot]).mul_(self.routing.weights[tokens, ranks, None])
            total.index_add_(0, tokens, result)
        out.copy_(total)

    def reference_scratch(self) -> int:
        tokens, (_, hidden, width) = len(self.x), self.down.shape
        held = 4 * tokens * (3 * hidden + width) + 64 * self.routing.experts.numel()
        return held + max(product_scratch(tokens, 2 * width, hidden), product_scratch(tokens, hidden, width))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, top_k), (slots, hidden, width) = self.routing.experts.shape, self.down.shape
        if slots == 0:
            out.zero_()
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
        activations = out.new_empty(tokens * top_k, width)  # by slot
        results = out.new_empty(tokens * top_k, hidden)  # by token
        launcher(self._product(activations, self.x, self.gate_up, order, bounds, gated=True))
        launcher(self._product(results, activations, self.down, order, bounds, gated=False))
        launcher(
            Launch(
                _sum_pairs,
                grid=lambda tile: (tokens, triton.cdiv(hidden, tile["BLOCK"])),
                args=(out, results, *self.routing, self.slot_of),
                constants={"HIDDEN": hidden, "TOP_K": top_k},
                tiles=[{"BLOCK": 512, "num_warps": 2}],
            )
        )

    def _product(
        self, out: Tensor, x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor, *, gated: bool
    ) -> Launch:
        (tokens, top_k), (pairs, columns), slots = self.routing.experts.shape, out.shape, len(weights)

        def grid(tile: Tile) -> tuple[int]:
            # Each slot in use may end in one partial block.
            blocks = min(pairs, pairs // tile["BLOCK_M"] + slots)
            return (blocks * triton.cdiv(columns, tile["BLOCK_N"]),)

        return Launch(
            _expert_product,
            grid,
            args=(out, x, weights, order, bounds),
            constants={
                "N": columns,
                "K": x.shape[1],
                "TOP_K": top_k,
                "GATED": gated,
                "SLOTS": slots,
                "BLOCK_SLOTS": power_of_two(slots),
            },
            tiles=_product_tiles(size_class(tokens) * top_k / len(self.slot_of), gated, out.itemsize),
            size_class=size_class(tokens),
        )


def _product_tiles(pairs_per_expert: float, gated: bool, item_size: int) -> Iterator[Tile]:
    """Few pairs are bound by reading weights, and need many small programs. Many are bound by arithmetic."""
    if item_size == 4:  # float32 has no matrix instructions, and a large tile would spill
        m, n, k, warps, stages = 16, 64, 32, 4, 2
    elif pairs_per_expert <= 1:
        m, n, k, warps, stages = 16, 64, 128, 4, 4
    elif pairs_per_expert <= 8:
        m, n, k, warps, stages = 16, 128, 128, 4, 3
    elif pairs_per_expert <= 64:
        m, n, k, warps, stages = 64, 128, 64, 4, 3
    else:
        m, n, k, warps, stages = 128, 256, 64, 8, 4
    # A gated program takes its columns twice: from the gate and from the up projection.
    best = {
        "BLOCK_M": m,
        "BLOCK_N": n // 2 if gated else n,
        "BLOCK_K": k,
        "num_warps": warps,
        "num_stages": stages,
    }
    return shrinking(best, "BLOCK_N", "BLOCK_K", "BLOCK_M")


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
    weights: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program takes a block of one slot's pairs, and a block of output columns.

    GATED is the first product: it gathers tokens, applies the activation and writes by slot. The second
    reads by slot and scatters to pairs.
    """
    block = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    column = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)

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
    depth = tl.arange(0, BLOCK_K)
    inputs = x + (pair // TOP_K if GATED else real_row).to(tl.int64)[:, None] * K + depth[None, :]
    matrix_row = slot.to(tl.int64) * (2 * N if GATED else N) + tl.minimum(column, N - 1)
    matrix = weights + matrix_row[None, :] * K + depth[:, None]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        deep = depth < (BLOCK_K if K % BLOCK_K == 0 else K - k)
        a = tl.load(inputs + k, deep[None, :], 0.0)
        total = tl.dot(a, tl.load(matrix + k, deep[:, None], 0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(a, tl.load(matrix + N * K + k, deep[:, None], 0.0), up, input_precision="ieee")
    if GATED:
        total = total * tl.sigmoid(total) * up
    target = out + (row if GATED else pair).to(tl.int64)[:, None] * N + column[None, :]
    tl.store(target, total, (row < end)[:, None] & (column < N)[None, :])


@triton.jit
def _sum_pairs(
    out: tl.tensor,
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slot_of: tl.tensor,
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
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
