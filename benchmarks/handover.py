"""A prefill and a decode process on one machine: the rate at which pages move, and each one's memory against its plan.

    python -m benchmarks.handover Qwen3-30B-A3B --layers 8 --gpu-memory 24GiB

Flags that it does not know go to both. Weights are random, and it plays the router's part itself. On a GPU it needs
nvidia-ml-py. The exit status is 1 if decode computed a prompt, answered otherwise than prefill, or passed its plan.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.shapes import MODELS, save_config
from snugllm.spec.sizes import MIB
from snugllm.spec.step import PAGE_SIZE
from tests.support.roles import post, prefilled, two_nodes
from tests.support.server import SNUG, Server, idle_metrics

REPEATS = 3
ANSWER = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
TOLERANCE = 1e-3  # of a log-probability: both nodes run the same kernels on the same pages


def scores(server: Server, body: dict[str, Any]) -> list[float]:
    return list(post(server, body).raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"])


def distance(ours: list[float], theirs: list[float]) -> float:
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))


def hand_over(prefill: Server, decode: Server, pages: int) -> bool:
    """The prompt is whole pages and one token, so prefill, asked again, runs just what decode does."""
    body, unrelated = (ANSWER | {"prompt": [*random.choices(range(1000), k=pages * PAGE_SIZE), 1]} for _ in range(2))
    handed, before, started = prefilled(prefill, body), idle_metrics(decode.url), time.monotonic()
    answer, took = scores(decode, handed), time.monotonic() - started
    gained = {name: value - before[name] for name, value in idle_metrics(decode.url).items()}
    computed = gained["prompt_tokens_total"] - gained["external_prefix_cache_hits_total"]
    size, seconds = gained["nixl_bytes_transferred_sum"], gained["nixl_xfer_time_seconds_sum"]
    error, control = (distance(answer, scores(prefill, each)) for each in (body, unrelated))
    print(
        f"{pages * PAGE_SIZE + 1:>6} tokens: {size / MIB:7.1f} MiB in {1000 * seconds:7.1f} ms, "
        f"{size / max(seconds, 1e-9) / 1e9:6.2f} GB/s; answered in {1000 * took:.0f} ms; "
        f"decode computed {computed:.0f}; log-probabilities differ by {error:.1g} (another prompt's by {control:.1g})"
    )
    return computed == 1 and error < TOLERANCE


def measure(arguments: list[str], lengths: list[int]) -> bool:
    command = [*SNUG, "plan", *arguments, "--json", "--role"]
    planners = [subprocess.Popen([*command, role], stdout=subprocess.PIPE) for role in ("prefill", "decode")]
    with two_nodes(*arguments) as nodes:
        try:
            plans = [json.loads(planner.communicate()[0]) for planner in planners]
            watchers = []
            if plans[0]["gpu"]:
                from benchmarks.peaks import Peaks

                watchers = [Peaks(node.process.pid) for node in nodes]
            checks = [hand_over(*nodes, length // PAGE_SIZE) for length in lengths for _ in range(REPEATS)]
        finally:
            for node in nodes:
                node.process.terminate()
                print(*node.process.stderr, sep="", end="", file=sys.stderr)
    for plan, peaks in zip(plans, watchers, strict=False):
        for memory, peak in (("device", peaks.gpu), ("host", peaks.host)):
            total = sum(plan["memory"][memory]["items"].values())
            print(f"{plan['role']}, {memory}: peak {peak // MIB} of {total // MIB} MiB planned ({peak / total:.1%})")
            checks.append(0 < peak <= total)
    return all(checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 16384])
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        sys.exit(not measure([folder, "--load-format", "dummy", "--skip-tokenizer-init", *flags], args.lengths))


if __name__ == "__main__":
    main()
