"""Time decoding with a drafter of EAGLE-3's shape, whose acceptance is forced, against plain decoding and vLLM.

    python benchmarks/drafts.py --peers vllm

It needs a GPU with 80 GB and no network. Random weights accept nothing, so the drafts and their verification are real
and only the verdict is forced. docs/speculation.md has the method.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine import Setup, started
from generations import PROMPT, Trial
from shapes import MODELS, save_config, save_eagle3_config, vocab_size

DRAFTS = 3
TOKENS = 256  # of each answer
HEADLINE = 2.7


def rates_for(length: float) -> list[float]:
    """Return how often a row gets as far as each draft, if all are as likely and make this many tokens a step."""
    chances = (step / 1000 for step in range(1001))
    chance = min(chances, key=lambda each: abs(sum(each**power for power in range(1 + DRAFTS)) - length))
    return [chance ** (1 + position) for position in range(DRAFTS)]


def speed(trial: Trial, batch: int) -> float:
    """Return the tokens a second of the decode alone. The call before it lets an engine adapt."""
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
    for batch in args.batches:
        steps = {drafts: snug.step_seconds(batch, drafts) for drafts in range(1 + DRAFTS)}
        costs = ", ".join(f"{seconds * plain[batch] / batch:.3f}" for seconds in steps.values())
        print(f"At {batch}, a step with 0 to {DRAFTS} drafts costs as much as {costs} plain ones.")
        print(f"  With all of them, it hits {snug.experts_hit(batch, DRAFTS):.1f} of a layer's experts.", flush=True)
    return headline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", choices=MODELS, default="Qwen3-30B-A3B")
    add("--layers", type=int)
    add("--batches", nargs="+", type=int, default=[1, 16, 64])
    add("--lengths", nargs="*", type=float, default=[HEADLINE, 1, 2, 3, 4], help="tokens a step; 1 accepts nothing")
    add("--repeats", type=int, default=3)
    add("--snug-options", type=json.loads, default={}, metavar="JSON", help="keyword arguments of Snug's LLM")
    add("--peers", nargs="*", choices=["vllm"], default=[])
    add("--peer-python", default=sys.executable, metavar="PATH", help="the Python that has the peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        save_eagle3_config(args.model, Path(folder, "drafter"))
        drafter = {"method": "eagle3", "model": f"{folder}/drafter", "num_speculative_tokens": DRAFTS}
        sizes = {"max_num_seqs": max(args.batches)}
        setup = Setup(folder, args.batches, [], False, 4608, sizes | args.snug_options)
        with started("snug_engine", setup) as engine:
            trial = Trial(engine, vocab_size(args.model), args.repeats)
            plain = {batch: speed(trial, batch) for batch in args.batches}
        show("Plain, in tokens/s", plain)
        with started(
            "forced_engine", setup._replace(options={**setup.options, "speculative_config": drafter})
        ) as engine:
            headline = measure_forced(Trial(engine, vocab_size(args.model), args.repeats), args, plain)
        if args.peers:
            forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates_for(HEADLINE)}
            # Its batches shrink as requests end, so it needs its graphs of every size.
            setup = setup._replace(has_mix=True, options=sizes | {"speculative_config": drafter | forced})
            with started("peers.vllm_engine", setup, args.peer_python) as engine:
                trial = Trial(engine, vocab_size(args.model), args.repeats)
                theirs = {batch: speed(trial, batch) for batch in args.batches}
                show(f"{engine.describe()}, forced to {HEADLINE}", theirs, plain)
            show("Snug over that", headline, theirs)


if __name__ == "__main__":
    main()
