"""A step of many tokens uses most of the GPU's cached experts, so few misses can take their slots.

The bus then brings further misses to a buffer, where they serve this one step, until it is as busy as the CPU.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.experts.admit import duration, duration_of, find_chosen
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation


@dataclass
class Divert(Operation[None]):
    """It divides the misses that `Admit` has left between a buffer and the CPU, and lists the copies."""

    experts: Tensor  # [tokens, top_k] int32; -1 for padding
    on_cpu: Tensor  # [experts] int32, as `Admit` leaves it
    admitted: Tensor  # its moves
    in_buffer: Tensor  # [experts] int32: each one's slot in the buffer, or -1
    left: Tensor  # [experts] int32: `on_cpu`, without those
    moves: Tensor  # as `CopyRows` takes them
    fetch_cost: float
    most: int  # copies

    def output(self) -> None:
        return None

    def reference(self, out: None) -> None:
        chosen = self.experts[self.experts >= 0].unique()
        misses = chosen[self.on_cpu[chosen] >= 0]
        admitted = int(self.admitted[0])
        choices = range(min(len(misses), self.most) + 1)
        copies = min(choices, key=lambda count: duration(admitted + count, admitted + len(misses), self.fetch_cost))
        diverted = misses[:copies]
        slots = torch.arange(copies, dtype=torch.int32)
        self.in_buffer.fill_(-1)[diverted] = slots
        self.left.copy_(self.on_cpu)[diverted] = -1
        self.moves[0] = copies
        self.moves[1 : 1 + 2 * copies] = torch.stack([self.on_cpu[diverted], slots], dim=1).flatten()

    def reference_scratch(self) -> int:
        return 32 * (self.experts.numel() + len(self.on_cpu))

    def triton(self, out: None, launcher: Launcher) -> None:
        experts = len(self.on_cpu)
        launcher(
            Launch(
                _divert,
                grid=lambda _: (1,),
                args={
                    "moves": self.moves,
                    "in_buffer": self.in_buffer,
                    "left": self.left,
                    "on_cpu": self.on_cpu,
                    "admitted": self.admitted,
                    "experts": self.experts,
                    "pairs": self.experts.numel(),
                    "most": self.most,
                    "fetch_cost": self.fetch_cost,
                },
                constants={"EXPERTS": experts},
                tiles=[{"BLOCK_E": power_of_two(experts + 1), "BLOCK_PAIRS": 16, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["pairs", "most"])
def _divert(
    moves: tl.tensor,
    in_buffer: tl.tensor,
    left: tl.tensor,
    on_cpu: tl.tensor,
    admitted: tl.tensor,
    experts: tl.tensor,
    pairs: int,
    most: int,
    fetch_cost: float,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BLOCK_E)
    real = expert < EXPERTS
    home = tl.load(on_cpu + expert, real, -1)
    is_miss = find_chosen(experts, pairs, expert, BLOCK_PAIRS) & (home >= 0)
    misses = tl.sum(is_miss.to(tl.int32))

    count = tl.arange(0, BLOCK_E)
    earlier = tl.load(admitted)
    durations = duration_of(earlier + count, earlier + misses, fetch_cost)
    copies = tl.argmin(tl.where(count <= tl.minimum(misses, most), durations, float("inf")), 0)

    slot = tl.cumsum(is_miss.to(tl.int32), 0) - 1
    is_diverted = is_miss & (slot < copies)
    tl.store(moves, copies)
    tl.store(moves + 1 + 2 * slot, home, is_diverted)
    tl.store(moves + 2 + 2 * slot, slot, is_diverted)
    tl.store(in_buffer + expert, tl.where(is_diverted, slot, -1), real)
    tl.store(left + expert, tl.where(is_diverted, -1, home), real)
