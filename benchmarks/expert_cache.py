"""How often the experts that real granite chooses would be on the GPU, and how often Snug guesses them.

    python benchmarks/expert_cache.py routing.npz

routing.py records the file. This replays it through each policy from a cold start, and needs no GPU.
"""

import argparse

import numpy as np
import torch
from routing import EXPERTS, QUESTIONS, Recorded

from snugllm.kernels.experts.admit import Admit
from snugllm.model.experts.popularity import PERIOD, Popularity


def exchanged_hits(uses: np.ndarray, slots: int) -> int:
    """Return the hits where each expert is held once."""
    first = np.broadcast_to(np.arange(EXPERTS) < slots, uses.shape[1:])
    popularity = Popularity(first.copy(), ~first)
    hits = 0
    for start in range(0, len(uses), PERIOD):
        in_period = uses[start : start + PERIOD].sum(0)
        hits += in_period[popularity.resident].sum()
        popularity.update(in_period)
    return hits


def cached_hits(chosen: np.ndarray, slots: int, fetch_cost: float) -> tuple[int, int]:
    """Return one layer's hits where the GPU is a cache, and the misses that the bus takes."""
    homes = torch.arange(EXPERTS, dtype=torch.int32)
    on_gpu = torch.where(homes < slots, homes, -1)
    on_cpu = torch.where(homes < slots, -1, homes)
    scores = torch.zeros(EXPERTS)
    moves = torch.zeros(1 + 2 * slots, dtype=torch.int32)
    hits = 0
    copies = 0
    for experts in torch.from_numpy(chosen):
        hits += int((on_gpu[experts] >= 0).sum())
        Admit(experts[None], scores, homes, on_gpu, on_cpu, moves, fetch_cost, most=slots).reference(None)
        copies += int(moves[0])
    return hits, copies


def show(recorded: Recorded, fetch_cost: float) -> None:
    chosen, guessed = recorded
    uses = (chosen[..., None] == np.arange(EXPERTS)).sum(2)
    totals = uses.sum(0)
    print("slots   first N  best fixed  held once     cached  by the bus")
    for slots in (4, 8, 11, 16, 24):
        cached = np.sum([cached_hits(layer, slots, fetch_cost) for layer in chosen.swapaxes(0, 1)], axis=0)
        counts = (totals[:, :slots].sum(), np.sort(totals)[:, -slots:].sum(), exchanged_hits(uses, slots), *cached)
        print(f"{slots:5}", *(f"{count / chosen.size:10.1%}" for count in counts))
    is_right = (guessed[:, 1:, :, None] == chosen[:, 1:, None, :]).any(-1)
    print("Guesses that are chosen, from the first on:", *(f"{share:.0%}" for share in is_right.mean((0, 1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--fetch-cost", type=float, default=2.2, help="RAM's bandwidth over the bus's")
    args = parser.parse_args()
    for name in QUESTIONS:
        recorded = Recorded.load(args.path, name)
        print(f"The {name} questions have {len(recorded.chosen):,} tokens.")
        show(recorded, args.fetch_cost)


if __name__ == "__main__":
    main()
