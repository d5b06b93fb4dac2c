"""Six cases of decode attention and two of prefill, against the floor and the peers' kernels.

    python benchmarks/attention.py --peers sglang flashinfer cudnn

It needs a GPU with 8 GB. docs/performance.md has the method.
"""

from functools import partial
from importlib import import_module

import torch
from attention_cases import CASES
from contest import contest
from results import Results, Row, arguments
from unplanned import Unplanned, by_reference


def main() -> None:
    args = arguments(__doc__, ["sglang", "flashinfer", "cudnn"]).parse_args()
    peers = [import_module(f"peers.{name}_attention") for name in args.peers]
    results, run = Results(args.json), Unplanned().run
    torch.manual_seed(0)
    for case in (case for case in CASES if args.only.search(case.name)):
        with torch.device("cuda"):
            case.draw()
        row = Row(f"Attention, {case.phase}", case.name, 1e6 * results.roofline.seconds(case.bytes, case.flops))
        entries = (entry for peer in peers for entry in peer.entries(case))
        results.add(contest(row, partial(case.snug, run), entries, case.snug(by_reference), tolerance=1e-2))
    results.summarise()


if __name__ == "__main__":
    main()
