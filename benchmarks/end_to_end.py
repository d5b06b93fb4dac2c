"""Decode rate and time to first token of Snug and its peers, one after the other, against the floor.

    python benchmarks/end_to_end.py --peers sglang
    python benchmarks/end_to_end.py --model GLM-4.7-Flash

It needs a GPU with 80 GB and no network: weights are random. docs/performance.md has the method.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

import triton
from generations import CASES, Times, measure, routed_prompt, show_routing
from results import SNUG, Results, Row, arguments
from shapes import MODELS, save_config

from snugllm import LLM
from snugllm.cli.bench.floors import Demands
from snugllm.cli.bench.stopwatch import generator
from snugllm.kernels.experts.fused import FusedExperts

PEERS = {"sglang": "SGLang", "transformers": "transformers"}


def run_snug(folder: str, args: argparse.Namespace, **options: Any) -> tuple[Times, Demands]:
    start = time.perf_counter()
    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
    attention = llm.plan.to_json()["attention"]
    print(f"Snug was ready in {time.perf_counter() - start:.1f} s, with {llm.plan.limits} and {attention}")
    compiled, ran = [], []
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda **event: compiled.append(event["src"])
        times = measure(partial(generator, llm), args)
    print(f"Kernels compiled or loaded after ready: {len(compiled)}")

    def note(operation: object, *_: object) -> None:
        if isinstance(operation, FusedExperts):
            ran.append(operation.routing.experts.cpu())

    generate = generator(llm, temperature=0)
    prompt = routed_prompt(generate, args)
    with llm.engine.runner.watching(note):
        generate([prompt], 1)
    show_routing(SNUG, ran)
    return times, Demands.of(llm)


def run_peer(name: str, folder: str, args: argparse.Namespace) -> Times:
    return import_module(f"peers.{name}_engine").run(folder, args)


def apart(*call: Any, **options: Any) -> Any:
    """In a process of its own, which leaves the card empty however it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), random.seed, (0,)) as pool:
        return pool.submit(*call, **options).result()


def main() -> None:
    parser = arguments(__doc__, list(PEERS))
    parser.add_argument("--model", choices=MODELS, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shared-memory", type=int, help="also run Snug with its tiles capped to this many bytes")
    parser.add_argument("--attention-backends", nargs="+", default=[], help="also run Snug with each, besides auto")
    parser.add_argument("--sglang-attention", choices=["flashinfer", "triton"], default="flashinfer")
    args = parser.parse_args()
    if args.peers and args.model != "Qwen3-30B-A3B":
        parser.error("The peers are set up for Qwen3-30B-A3B alone.")
    results = Results(args.json)
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        ours, demands = apart(run_snug, folder, args)
        engines = {SNUG: ours}
        if args.shared_memory:
            engines["Snug, capped"], _ = apart(run_snug, folder, args, shared_memory=args.shared_memory)
        for backend in args.attention_backends:
            engines[f"Snug, {backend}"], _ = apart(run_snug, folder, args, attention_backend=backend)
        for name in args.peers:
            try:
                engines[PEERS[name]] = apart(run_peer, name, folder, args)
            except Exception:
                print(f"FAILED: {name}\n{traceback.format_exc()}")
    for case in (case for case in CASES if case.name in ours):
        times = {name: 1e6 * each[case.name] for name, each in engines.items() if case.name in each}
        notes = {name: case.describe(time / 1e6) for name, time in times.items()}
        results.add(Row(args.model, case.name, 1e6 * case.floor(demands, results.roofline), times, notes))


if __name__ == "__main__":
    main()
