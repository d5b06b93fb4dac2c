"""Six cases of decode attention and two of prefill, against the floor.

python benchmarks/attention.py [--only WORD]
"""

import argparse
import statistics
from functools import partial

import torch
from attention_cases import CASES
from replays import Unplanned, by_reference, microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names have this")
    only = parser.parse_args().only
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    run, ratios = Unplanned().run, {}
    for case in (case for case in CASES if only in case.name):
        case.draw()
        floor, expected = max(case.bytes / 3e6, case.flops / 798e6), case.snug(by_reference).float()
        time, error = microseconds(partial(case.snug, run)), (case.snug(run) - expected).norm() / expected.norm()
        ratios.setdefault("decode" if case.new == 1 else "prefill", []).append(time / floor)
        print(f"{case.name:36} floor {floor:6.1f} µs, Snug {time:6.1f}, {time / floor:.2f} x, error {error:.4f}")
    for phase, each in ratios.items():
        print(f"{phase}: {statistics.geometric_mean(each):.2f} times the floor")


if __name__ == "__main__":
    main()
