"""Six cases of decode attention and two of prefill, against the floor and the peers' kernels.

    python benchmarks/attention.py --peers sglang flashinfer cudnn

"Snug" is --attention-backend auto. It needs a GPU with 8 GB. docs/performance.md has the method.
"""

from functools import partial
from importlib import import_module
from itertools import chain

import torch
from attention_cases import CASES
from contest import Entry, contest
from results import SNUG, Results, Row, arguments
from unplanned import Unplanned, by_reference

LIBRARIES = ["flashinfer", "cudnn"]


def main() -> None:
    args = arguments(__doc__, ["sglang", *LIBRARIES]).parse_args()
    peers = [import_module(f"peers.{name}_attention") for name in args.peers]
    backends = ["triton", *(name for name in args.peers if name in LIBRARIES)]
    results, run = Results(args.json), Unplanned().run
    torch.manual_seed(0)
    for case in (case for case in CASES if args.only.search(case.name)):
        with torch.device("cuda"):
            case.draw()
        row = Row(f"Attention, {case.phase}", case.name, 1e6 * results.roofline.seconds(case.bytes, case.flops))
        named = (Entry(f"{SNUG}, {name}", "as planned", partial(case.prepare, run, name)) for name in backends)
        entries = chain(named, *(peer.entries(case) for peer in peers))
        results.add(
            contest(row, case.prepare(run, "auto"), entries, case.prepare(by_reference, "triton")(), tolerance=1e-2)
        )
    results.summarise()


if __name__ == "__main__":
    main()
