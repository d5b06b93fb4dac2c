"""Time the decode steps and first tokens of Snug and its peers, over a grid of sizes and formats.

    python benchmarks/end_to_end.py --peers vllm
    python benchmarks/end_to_end.py --models GLM-4.7-Flash --batches 3 100 --prompts 700

It needs a GPU with 80 GB and no network, since weights are random. docs/performance.md has the method.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import mix
from engine import MOST_REQUESTS, Setup, started
from generations import GREEDY, PROMPT, STEPS, Case, Decode, FirstToken, Mix, Timing, Trial
from results import SNUG, Results, Row, arguments
from shapes import MODELS, save_config, vocab_size

GRID = ["Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8", "Qwen3-30B-A3B-int4", "GLM-4.7-Flash"]
_GPT_OSS = ["gpt-oss-20b", "gpt-oss-120b"]
BATCHES = [1, 2, 4, 5, 8, 16, 64, 256]
PROMPTS = [64, 256, 512, 1024, 2048, 4096, 8000]


class Peer(NamedTuple):
    name: str
    module: str  # in peers/
    models: Sequence[str]  # that it is set up for
    takes_mix: bool = False
    most_batch: int = MOST_REQUESTS
    options: Mapping[str, Any] = {}


PEERS = {
    "vllm": Peer("vLLM", "vllm_engine", [*GRID, "Qwen3.5-35B-A3B", *_GPT_OSS], takes_mix=True),
    "vllm-marlin": Peer("vLLM with Marlin", "vllm_engine", _GPT_OSS, options={"moe_backend": "marlin"}),
    "sglang": Peer("SGLang", "sglang_engine", GRID[:1]),
    "transformers": Peer("transformers", "transformers_engine", GRID[:1], most_batch=64),
}


def parse_arguments() -> argparse.Namespace:
    parser = arguments(__doc__, list(PEERS))
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=GRID)
    add("--batches", nargs="*", type=int, default=BATCHES, metavar="N", help=f"of up to {MOST_REQUESTS} requests")
    add("--prompts", nargs="*", type=int, default=PROMPTS, metavar="TOKENS")
    add("--random", type=int, default=0, metavar="N", help="add so many cases, whose model and size are drawn anew")
    add("--mix", type=int, nargs="?", const=mix.REQUESTS, metavar="REQUESTS", help="give the first model the mix too")
    add("--every-batch", type=int, metavar="N", help="also time Snug's step at every batch up to N")
    add("--sampled", action="store_true", help="decode with temperature 0.7 and top-p 0.9, and not greedily")
    add("--layers", type=int)
    add("--repeats", type=int, default=3)
    add("--snug-options", type=json.loads, default={}, metavar="JSON", help="keyword arguments of Snug's LLM")
    add("--peer-options", type=json.loads, default={}, metavar="JSON", help="keyword arguments of the peers' engines")
    add("--peer-python", default=sys.executable, metavar="PATH", help="the Python that has the peers")
    args = parser.parse_args()
    if not all(1 <= batch <= MOST_REQUESTS for batch in [*args.batches, args.every_batch or 1]):
        parser.error(f"A batch has 1 to {MOST_REQUESTS} requests.")
    return args


def draw_cases(args: argparse.Namespace) -> dict[str, list[tuple[str, Case]]]:
    """Return each model's cases, with the group that each counts in."""
    sampling = mix.SAMPLING if args.sampled else GREEDY
    grid: list[Case] = [*map(FirstToken, args.prompts), *(Decode(batch, sampling) for batch in args.batches)]
    cases = {model: [("The grid", case) for case in grid if args.only.search(case.name)] for model in args.models}
    rng = random.Random()
    left = args.random
    while left:
        batch = Decode(mix.log_uniform(rng, BATCHES[0], BATCHES[-1]), sampling)
        prompt = FirstToken(mix.log_uniform(rng, PROMPTS[0], PROMPTS[-1]))
        drawn = batch if left % 2 else prompt
        own = cases[rng.choice(args.models)]
        if all(case.name != drawn.name for _, case in own):
            own.append(("Drawn at random", drawn))
            left -= 1
    if args.mix:
        cases[args.models[0]].append(("The mix", Mix(args.mix)))
    return cases


def setup_for(folder: str, cases: Sequence[Case], options: Mapping[str, Any]) -> Setup:
    prompts = [case.length for case in cases if isinstance(case, FirstToken)]
    return Setup(
        folder=folder,
        batches=[case.batch for case in cases if isinstance(case, Decode)],
        prompts=prompts,
        has_mix=any(isinstance(case, Mix) for case in cases),
        longest=max([mix.PROMPTS[1], *prompts]) + max(mix.ANSWERS[1], PROMPT + STEPS),
        options=options,
    )


def measure(trial: Trial, cases: Sequence[Case], setup: Setup, timings: dict[str, Timing]) -> None:
    """Add to `timings` by the cases' names, so that an engine which fails keeps what it has done."""
    start = time.perf_counter()
    print(f"{trial.engine.describe()} was ready in {time.perf_counter() - start:.1f} s.", flush=True)
    for case in cases:
        timing = timings[case.name] = trial.steady(case)
        print(f"  {case.name}: {case.describe(timing.seconds)}{timing.remark}", flush=True)
    hit = trial.experts_hit(setup.batches) if setup.batches else {}
    if hit:
        print("  A layer's experts that a step hits:", ", ".join(f"{hit[batch]:.1f} at {batch}" for batch in hit))


def show_every_batch(seconds: Mapping[int, float]) -> None:
    print("  A step's ms from batch 1 up:", *(f"{1000 * each:.2f}" for each in seconds.values()))
    gains = {less: more / seconds[more] / (less / seconds[less]) for less, more in pairwise(seconds)}
    if gains:
        worst = min(gains, key=gains.__getitem__)
        print(f"  Tokens a second at batch n + 1 over n: at least {gains[worst]:.3f}, for n = {worst}")


def compare(model: str, grouped: Sequence[tuple[str, Case]], args: argparse.Namespace, results: Results) -> None:
    cases = [case for _, case in grouped]
    timings: dict[str, dict[str, Timing]] = {SNUG: {}}
    with tempfile.TemporaryDirectory() as folder:
        save_config(model, folder, args.layers)
        setup = setup_for(folder, cases, args.snug_options)
        snug: Any
        with started("snug_engine", setup) as snug:
            measure(Trial(snug, vocab_size(model), args.repeats), cases, setup, timings[SNUG])
            floors = {case.name: snug.floor(case, results.roofline) for case in cases}
            if args.every_batch:
                show_every_batch(snug.step_times(args.every_batch))
        for peer in (PEERS[name] for name in args.peers):
            taken = [case for case in cases if takes(peer, model, case)]
            if not taken:
                continue
            setup = setup_for(folder, taken, {**peer.options, **args.peer_options})
            try:
                with started(f"peers.{peer.module}", setup, args.peer_python) as engine:
                    trial = Trial(engine, vocab_size(model), args.repeats)
                    measure(trial, taken, setup, timings.setdefault(peer.name, {}))
            except (EOFError, ConnectionError):
                print(f"FAILED: {peer.name} on {model}")
    for group, case in grouped:
        own = {name: each[case.name] for name, each in timings.items() if case.name in each}
        results.add(row_of(group, f"{model}: {case.name}", case, floors[case.name], own))


def takes(peer: Peer, model: str, case: Case) -> bool:
    if model not in peer.models:
        return False
    if isinstance(case, Decode):
        return case.batch <= peer.most_batch
    return peer.takes_mix or not isinstance(case, Mix)


def row_of(group: str, name: str, case: Case, floor: float, timings: Mapping[str, Timing]) -> Row:
    """A peer's time that is in doubt is left out, so that it flatters no ratio."""
    row = Row(group, name, 1e6 * floor)
    for engine, timing in timings.items():
        doubt = timing.doubt(floor)
        if doubt:
            print(f"DOUBTFUL: {name}, {engine}, {case.describe(timing.seconds)}: {doubt}")
        if engine == SNUG or not doubt:
            row.times[engine] = 1e6 * timing.seconds
            row.notes[engine] = case.describe(timing.seconds) + timing.remark
    return row


def main() -> None:
    args = parse_arguments()
    results = Results(args.json)
    for model, cases in draw_cases(args).items():
        print(model, flush=True)
        compare(model, cases, args, results)
    results.summarise()


if __name__ == "__main__":
    main()
