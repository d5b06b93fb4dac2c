"""The GPU chooses which of a step's missing experts enter its cache, while the CPU computes the other misses.

An expert's *score* is the share of recent steps that chose it. The miss with the best score takes the slot with the
worst. That goes on while the bus would finish before the CPU, or the lead in score is worth the delay.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation

DECAY = 0.95  # of a score, in one step
LEAD_WORTH = 2.0  # A lead of 1 in score is worth a delay of this many copies.

_DECAY = tl.constexpr(DECAY)
_LEAD_WORTH = tl.constexpr(LEAD_WORTH)
_STAYS = tl.constexpr(2.0)  # more than any score


@dataclass
class Admit(Operation[None]):
    """It updates one layer's scores and tables, and lists the copies that must follow."""

    experts: Tensor  # [tokens, top_k] int32; -1 for padding
    scores: Tensor  # [experts] float32
    homes: Tensor  # [experts] int32: each one's slot in RAM, or -1 if it never moves
    on_gpu: Tensor  # [experts] int32: its slot on the GPU, or -1
    on_cpu: Tensor  # [experts] int32: its home if it is not on the GPU, or else -1
    moves: Tensor  # as `CopyRows` takes them
    fetch_cost: float  # of one copy, in the time that the CPU takes for an expert
    most: int  # copies

    def output(self) -> None:
        return None

    def reference(self, out: None) -> None:
        chosen = torch.zeros_like(self.homes, dtype=torch.bool)
        chosen[self.experts[self.experts >= 0]] = True
        self.scores.mul_(DECAY).add_(chosen, alpha=1 - DECAY)
        scores = self.scores.tolist()
        misses = (chosen & (self.on_cpu >= 0)).nonzero().flatten().tolist()
        unused = (~chosen & (self.on_gpu >= 0) & (self.homes >= 0)).nonzero().flatten().tolist()
        entering = sorted(misses, key=lambda expert: -scores[expert])
        leaving = sorted(unused, key=lambda expert: scores[expert])

        rows: list[int] = []
        for copies, (enters, leaves) in enumerate(zip(entering[: self.most], leaving, strict=False)):
            delay = duration(copies + 1, len(misses), self.fetch_cost) - duration(copies, len(misses), self.fetch_cost)
            if LEAD_WORTH * self.fetch_cost * (scores[enters] - scores[leaves]) <= delay:
                break
            slot = int(self.on_gpu[leaves])
            rows += [int(self.homes[enters]), slot]
            self.on_gpu[enters] = slot
            self.on_cpu[enters] = -1
            self.on_gpu[leaves] = -1
            self.on_cpu[leaves] = self.homes[leaves]
        self.moves[: 1 + len(rows)] = torch.tensor([len(rows) // 2, *rows])

    def reference_scratch(self) -> int:
        return 32 * (self.experts.numel() + len(self.homes))

    def triton(self, out: None, launcher: Launcher) -> None:
        experts = len(self.homes)
        launcher(
            Launch(
                _admit,
                grid=lambda _: (1,),
                args={
                    "moves": self.moves,
                    "scores": self.scores,
                    "on_gpu": self.on_gpu,
                    "on_cpu": self.on_cpu,
                    "homes": self.homes,
                    "experts": self.experts,
                    "pairs": self.experts.numel(),
                    "most": self.most,
                    "fetch_cost": self.fetch_cost,
                },
                constants={"EXPERTS": experts},
                tiles=[{"BLOCK_E": power_of_two(experts), "BLOCK_PAIRS": 16, "num_warps": 1 if experts <= 128 else 4}],
            )
        )


def duration(copies: int, misses: int, fetch_cost: float) -> float:
    """Return how long a layer's misses take if the bus brings some, in the time that the CPU takes for one."""
    return max(copies * fetch_cost, misses - copies)


@triton.jit(do_not_specialize=["pairs", "most"])
def _admit(
    moves: tl.tensor,
    scores: tl.tensor,
    on_gpu: tl.tensor,
    on_cpu: tl.tensor,
    homes: tl.tensor,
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
    home = tl.load(homes + expert, real, -1)
    slot = tl.load(on_gpu + expert, real, -1)
    score = tl.load(scores + expert, real, 0.0)
    chosen = find_chosen(experts, pairs, expert, BLOCK_PAIRS)
    score = _DECAY * score + tl.where(chosen, 1 - _DECAY, 0.0)
    entering = tl.where(chosen & (home >= 0) & (slot < 0), score, -1.0)
    leaving = tl.where(~chosen & (home >= 0) & (slot >= 0), score, _STAYS)
    misses = tl.sum((entering >= 0).to(tl.int32))

    copies = 0
    while copies < most:
        best, enters = tl.max(entering, 0, return_indices=True)
        worst, leaves = tl.min(leaving, 0, return_indices=True)
        delay = duration_of(copies + 1, misses, fetch_cost) - duration_of(copies, misses, fetch_cost)
        if (best >= 0) & (worst < _STAYS) & (_LEAD_WORTH * fetch_cost * (best - worst) > delay):
            freed = tl.sum(tl.where(expert == leaves, slot, 0))
            tl.store(moves + 1 + 2 * copies, tl.load(homes + enters))
            tl.store(moves + 2 + 2 * copies, freed)
            slot = tl.where(expert == enters, freed, tl.where(expert == leaves, -1, slot))
            entering = tl.where(expert == enters, -1.0, entering)
            leaving = tl.where(expert == leaves, _STAYS, leaving)
            copies += 1
        else:
            most = copies

    tl.debug_barrier()  # Warps may hold the same entries, and each must have read them before any writes them.
    tl.store(moves, copies)
    tl.store(scores + expert, score, real)
    tl.store(on_gpu + expert, slot, real)
    tl.store(on_cpu + expert, tl.where(slot < 0, home, -1), real)


@triton.jit
def find_chosen(experts: tl.tensor, pairs: tl.tensor, expert: tl.tensor, BLOCK_PAIRS: tl.constexpr) -> tl.tensor:
    """Tell for each `expert` whether any token chose it."""
    counts = tl.zeros_like(expert)
    first = 0
    while first < pairs:
        pair = first + tl.arange(0, BLOCK_PAIRS)
        counts += tl.sum((tl.load(experts + pair, pair < pairs, -1)[:, None] == expert[None, :]).to(tl.int32), 0)
        first += BLOCK_PAIRS
    return counts > 0


@triton.jit
def duration_of(copies: tl.tensor, misses: tl.tensor, fetch_cost: tl.tensor) -> tl.tensor:
    return tl.maximum(copies * fetch_cost, (misses - copies).to(tl.float32))
