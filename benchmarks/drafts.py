"""Time decoding with a drafter of EAGLE-3's shape, whose acceptance is forced, against plain decoding and vLLM.

    python benchmarks/drafts.py --peers vllm --costs ngram dflash
    python benchmarks/drafts.py --model GLM-4.7-Flash --lengths --costs mtp

It needs a GPU with 80 GB and no network. Random weights accept nothing, so the drafts and their verification are real
and only the verdict is forced. docs/performance.md has the method.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import Setup, started
from generations import PROMPT, Trial
from shapes import MODELS, save_config, save_drafter_config, vocab_size

DRAFTS = 3
TOKENS = 256  # of each answer
HEADLINE = 2.7
COSTED = (0, 1, 2, 3, 7, 15)  # the numbers of drafts whose steps are timed alone
_LEAST_ROWS = 4  # A smaller batch is repeated more often, since its forced length varies by chance.


def rates_for(length: float) -> list[float]:
    """Return how often a row gets as far as each draft, if all are as likely and make this many tokens a step."""
    chances = (step / 1000 for step in range(1001))
    chance = min(chances, key=lambda each: abs(sum(each**power for power in range(1 + DRAFTS)) - length))
    return [chance ** (1 + position) for position in range(DRAFTS)]


def speed(trial: Trial, batch: int) -> float:
    """Return the tokens a second of the decode alone. The call before it lets an engine adapt."""
    trial = replace(trial, repeats=trial.repeats * max(1, _LEAST_ROWS // batch))
    trial.run(batch, PROMPT, 48)
    trial.run(batch, PROMPT, 1)
    return batch * TOKENS / (trial.median(batch, PROMPT, 1 + TOKENS).seconds - trial.median(batch, PROMPT, 1).seconds)


def show(name: str, speeds: Mapping[int, float], over: Mapping[int, float] | None = None) -> None:
    ratios = {batch: f" ({speeds[batch] / over[batch]:.3f})" if over else "" for batch in speeds}
    print(f"{name}:", ", ".join(f"{speeds[batch]:,.1f}{ratios[batch]} at {batch}" for batch in speeds), flush=True)


def measure_forced(trial: Trial, args: argparse.Namespace, plain: Mapping[int, float]) -> dict[int, float]:
    """Print Snug's speeds with a drafter, and return those at the headline length."""
    snug: Any = trial.engine
    headline = {}
    for length, drafts in [(HEADLINE, DRAFTS), *((length, None) for length in args.lengths)]:
        speeds = {}
        notes = []
        for batch in args.batches:
            snug.force(rates_for(length), drafts)
            speeds[batch] = speed(trial, batch)
            notes.append(f"{snug.tokens_per_step():.2f}")
        show(f"Forced to {length} with {drafts or 'a choice of'} drafts", speeds, plain)
        print("  Tokens a step:", ", ".join(notes))
        headline = speeds if length == HEADLINE else headline
    return headline


def show_costs(snug: Any, method: str, plain: Mapping[int, float]) -> None:
    """Print what a step costs in plain ones, which is the length at which its drafts break even."""
    for batch in plain:
        counts = [drafts for drafts in snug.draft_counts(batch) if drafts in COSTED]
        costs = [f"{snug.step_seconds(batch, drafts) * plain[batch] / batch:.3f} with {drafts}" for drafts in counts]
        print(f"At {batch}, a step of {method} costs", ", ".join(costs), "drafts.")
        experts = snug.experts_hit(batch, counts[-1])
        print(f"  With {counts[-1]}, it hits {experts:.1f} of a layer's experts.", flush=True)


def with_drafter(setup: Setup, method: str, args: argparse.Namespace, **keys: Any) -> Setup:
    drafter = {"method": method, **keys}
    if method in ("eagle3", "dflash"):
        drafter["model"] = tempfile.mkdtemp(dir=setup.folder)
        save_drafter_config(args.model, method, Path(drafter["model"]), args.layers)
    return setup._replace(options={**setup.options, "speculative_config": drafter})


def measure_vllm(setup: Setup, args: argparse.Namespace, plain: Mapping[int, float]) -> dict[int, float]:
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates_for(HEADLINE)}
    setup = with_drafter(setup, "eagle3", args, num_speculative_tokens=DRAFTS, **forced)
    # Its batches shrink as requests end, so it needs its graphs of every size.
    with started("peers.vllm_engine", setup._replace(has_mix=True), args.peer_python) as engine:
        trial = Trial(engine, vocab_size(args.model), args.repeats)
        speeds = {batch: speed(trial, batch) for batch in args.batches}
        show(f"{engine.describe()}, forced to {HEADLINE}", speeds, plain)
    return speeds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", choices=MODELS, default="Qwen3-30B-A3B")
    add("--layers", type=int)
    add("--batches", nargs="+", type=int, default=[1, 16, 64])
    add("--lengths", nargs="*", type=float, default=[HEADLINE, 1, 2, 3, 4], help="tokens a step; 1 accepts nothing")
    add("--costs", nargs="*", choices=["ngram", "mtp", "dflash"], default=[], help="other drafters, for their costs")
    add("--repeats", type=int, default=3)
    add("--snug-options", type=json.loads, default={}, metavar="JSON", help="keyword arguments of Snug's LLM")
    add("--peers", nargs="*", choices=["vllm"], default=[])
    add("--peer-python", default=sys.executable, metavar="PATH", help="the Python that has the peers")
    args = parser.parse_args()
    if args.peers and HEADLINE not in args.lengths:
        parser.error(f"A peer is compared at a length of {HEADLINE}, which --lengths lacks.")
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        common = Setup(folder, args.batches, [], False, 4608, {"max_num_seqs": max(args.batches)})
        setup = common._replace(options={**common.options, **args.snug_options})
        with started("snug_engine", setup) as engine:
            trial = Trial(engine, vocab_size(args.model), args.repeats)
            plain = {batch: speed(trial, batch) for batch in args.batches}
        show("Plain, in tokens/s", plain)
        if args.lengths:
            with started("forced_engine", with_drafter(setup, "eagle3", args, num_speculative_tokens=DRAFTS)) as engine:
                headline = measure_forced(Trial(engine, vocab_size(args.model), args.repeats), args, plain)
                show_costs(engine, "eagle3", plain)
        if args.peers:
            show("Snug over that", headline, measure_vllm(common, args, plain))
        for method in args.costs:
            with started("forced_engine", with_drafter(setup, method, args)) as engine:
                show_costs(engine, method, plain)


if __name__ == "__main__":
    main()
