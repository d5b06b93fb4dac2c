"""The GPU hands a layer's tokens to the CPU and takes back the result, in launches that a CUDA graph can hold.

Both sides read and write one mailbox in pinned memory. The GPU fills it and sets POSTED. The CPU's worker clears
that, computes, and sets DONE, which the GPU polls.

RAM would then be idle until the next layer is posted. So while the CPU computes, the GPU *guesses* the next layer's
experts, and the worker reads those into its caches as it waits. A guess changes no result.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.experts.route import Routing, find_slot
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div

# These are words of `Mailbox.signals`. Each side polls a cache line of its own.
POSTED = 0
TOKENS = 1
DONE = 16
STALLED = 17  # The GPU reads it and DONE as one.
SIGNALS = 32

GUESSES = 16
"""The mailbox has room for this many guesses of each layer. arguments.h has the same number."""

MOST_POLLS = 2**26
"""After this many the GPU sets STALLED and waits no more. A poll crosses the bus, so this is about a minute."""

_BLOCK = 1024
_POSTED = tl.constexpr(POSTED)
_TOKENS = tl.constexpr(TOKENS)
_DONE = tl.constexpr(DONE)
_STALLED = tl.constexpr(STALLED)
_GUESSES = tl.constexpr(GUESSES)


class Mailbox(NamedTuple):
    signals: Tensor  # [SIGNALS] int32; POSTED holds the layer's index plus 1
    x: Tensor  # [rows, hidden]
    slots: Tensor  # [rows, top_k] int32; -1 for an expert that is elsewhere
    weights: Tensor  # [rows, top_k] float32
    out: Tensor  # [rows, hidden] float32
    guesses: Tensor  # [layers, GUESSES] int32: slots, the likeliest first, and -1 for none


@dataclass
class Post(Operation[None]):
    """It puts a layer's tokens and their routing in the mailbox, and tells the CPU."""

    x: Tensor  # [tokens, hidden]
    routing: Routing
    slot_of: Tensor  # [experts] int32
    layer: int
    mailbox: Mailbox
    uses: Tensor | None = None  # [experts] int32, which counts each one's tokens

    def output(self) -> None:
        return None

    def reference(self, out: None) -> None:
        box = self.mailbox
        tokens = len(self.x)
        box.x[:tokens] = self.x
        box.weights[:tokens] = self.routing.weights
        box.slots[:tokens] = self.routing.slots(self.slot_of)
        if self.uses is not None:
            experts = self.routing.experts
            self.uses += torch.bincount(experts[experts >= 0], minlength=len(self.uses))
        box.signals[TOKENS] = tokens
        box.signals[DONE] = 0
        box.signals[POSTED] = self.layer + 1

    def reference_scratch(self) -> int:
        return 16 * (self.routing.experts.numel() + len(self.slot_of))

    def triton(self, out: None, launcher: Launcher) -> None:
        tokens, hidden = self.x.shape
        top_k = self.routing.experts.shape[1]
        box = self.mailbox
        launcher(
            Launch(
                _post_rows,
                grid=lambda tile: (tokens, ceil_div(hidden, tile["BLOCK"])),
                args={
                    "signals": box.signals,
                    "box_x": box.x,
                    "box_slots": box.slots,
                    "box_weights": box.weights,
                    "uses": self.uses,
                    "x": self.x,
                    "experts": self.routing.experts,
                    "weights": self.routing.weights,
                    "slot_of": self.slot_of,
                },
                constants={"HIDDEN": hidden, "TOP_K": top_k},
                tiles=[{"BLOCK": _BLOCK, "BLOCK_TOP": power_of_two(top_k), "num_warps": 4}],
            )
        )
        # The flag has a launch of its own, so that all the rows have landed before it does.
        launcher(
            Launch(
                _raise_flag,
                grid=lambda _: (1,),
                args={"signals": box.signals, "value": self.layer + 1},
                constants={},
                tiles=[{"num_warps": 1}],
            )
        )


@dataclass
class Guess(Operation[None]):
    """It tells the CPU which of a layer's experts the step's first token is likely to choose."""

    routing: Routing  # of the layer's router, on an earlier layer's input
    slot_of: Tensor  # [experts] int32
    guesses: Tensor  # that layer's row in the mailbox

    def output(self) -> None:
        return None

    def reference(self, out: None) -> None:
        slots = self.routing.slots(self.slot_of)[0, :GUESSES]
        self.guesses[: len(slots)] = slots

    def reference_scratch(self) -> int:
        return 16 * (self.routing.experts.numel() + len(self.slot_of))

    def triton(self, out: None, launcher: Launcher) -> None:
        launcher(
            Launch(
                _post_guesses,
                grid=lambda _: (1,),
                args={"guesses": self.guesses, "experts": self.routing.experts, "slot_of": self.slot_of},
                constants={"TOP_K": self.routing.experts.shape[1]},
                tiles=[{"num_warps": 1}],
            )
        )


@dataclass
class Collect(Operation[Tensor]):
    """It waits for the CPU's result of the last `Post`, and adds `total` to it."""

    mailbox: Mailbox
    tokens: int
    total: Tensor | None
    device: torch.device

    def output(self) -> Tensor:
        return torch.empty_like(self.mailbox.x[: self.tokens], device=self.device)

    def reference(self, out: Tensor) -> None:
        signals = self.mailbox.signals
        result = self.mailbox.out[: self.tokens]
        while not signals[DONE] and not signals[STALLED]:
            time.sleep(0)
        out.copy_(result if self.total is None else result + self.total)

    def reference_scratch(self) -> int:
        return 8 * self.mailbox.out[: self.tokens].numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        box = self.mailbox
        hidden = out.shape[1]
        launcher(
            Launch(
                _await_flag,
                grid=lambda _: (1,),
                args={"signals": box.signals, "polls": MOST_POLLS},
                constants={},
                tiles=[{"num_warps": 1}],
            )
        )
        launcher(
            Launch(
                _collect_rows,
                grid=lambda tile: (self.tokens, ceil_div(hidden, tile["BLOCK"])),
                args={"out": out, "result": box.out, "total": self.total},
                constants={"HIDDEN": hidden},
                tiles=[{"BLOCK": _BLOCK, "num_warps": 4}],
            )
        )


@triton.jit
def _post_rows(
    signals: tl.tensor,
    box_x: tl.tensor,
    box_slots: tl.tensor,
    box_weights: tl.tensor,
    uses: tl.tensor,
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    slot_of: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(box_x + token * HIDDEN + column, tl.load(x + token * HIDDEN + column, column < HIDDEN), column < HIDDEN)
    if tl.program_id(1) == 0:
        pair = token * TOP_K + tl.arange(0, BLOCK_TOP)
        real = tl.arange(0, BLOCK_TOP) < TOP_K
        expert = tl.load(experts + pair, real, -1)
        tl.store(box_slots + pair, find_slot(slot_of, expert), real)
        if uses is not None:
            tl.atomic_add(uses + expert, 1, expert >= 0, sem="relaxed")
        tl.store(box_weights + pair, tl.load(weights + pair, real), real)
        if token == 0:
            tl.store(signals + _TOKENS, tl.num_programs(0))
            tl.store(signals + _DONE, 0)


@triton.jit(do_not_specialize=["value"])
def _raise_flag(signals: tl.tensor, value: int) -> None:
    tl.store(signals + _POSTED, value)


@triton.jit
def _post_guesses(guesses: tl.tensor, experts: tl.tensor, slot_of: tl.tensor, TOP_K: tl.constexpr) -> None:
    rank = tl.arange(0, _GUESSES)
    tl.store(guesses + rank, find_slot(slot_of, tl.load(experts + rank, rank < TOP_K, -1)), rank < TOP_K)


@triton.jit
def _poll(signals: tl.tensor) -> tl.tensor:
    """Read DONE and STALLED in one trip over the bus. The result is 0 while neither is set.

    Triton drops `volatile` on AMD, and then the loop around such a load. Adding 0 compiles to an atomic load on both
    NVIDIA and AMD, so nothing is written, and the bus need not support atomic updates.
    """
    both = (signals + _DONE).to(tl.pointer_type(tl.int64))
    return tl.atomic_add(both, 0, sem="acquire", scope="sys")


@triton.jit(do_not_specialize=["polls"])
def _await_flag(signals: tl.tensor, polls: int) -> None:
    answer = _poll(signals)
    while (answer == 0) & (polls > 0):
        answer = _poll(signals)
        polls -= 1
    if answer == 0:
        tl.store(signals + _STALLED, 1)


@triton.jit
def _collect_rows(
    out: tl.tensor, result: tl.tensor, total: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * HIDDEN + column
    # The poll's acquire orders this load after the CPU's stores. An atomic on a row would be an update across the bus.
    row = tl.load(result + place, column < HIDDEN, 0.0, cache_modifier=".cv")
    if total is not None:
        row += tl.load(total + place, column < HIDDEN, 0.0).to(tl.float32)
    tl.store(out + place, row, column < HIDDEN)
