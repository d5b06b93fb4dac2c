"""A prefill and a decode process on one machine: the rate at which pages move, and each one's memory against its plan.

    python -m benchmarks.handover Qwen3-30B-A3B --layers 8 --gpu-memory 24GiB

Flags that it does not know go to both. Weights are random, and it plays the router's part itself. It needs a GPU that
nothing else uses, and nvidia-ml-py. The exit status is 1 if decode computed a prompt or answered otherwise than
prefill, or if either passed its plan.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from typing import Any

import pynvml

from benchmarks.peaks import Peaks
from benchmarks.shapes import MODELS, save_config
from snugllm.spec.sizes import MIB
from snugllm.spec.step import PAGE_SIZE
from tests.support.roles import post, prefilled, two_nodes
from tests.support.server import SNUG, Server, eventually, idle_metrics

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


def used_on_cards() -> int:
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


def within(name: str, used: int, ledger: dict[str, Any]) -> bool:
    total = sum(ledger["items"].values())
    print(f"{name}: {used // MIB} of {total // MIB} MiB planned ({used / total:.1%})")
    return 0 < used <= total


def stop(node: Server) -> None:
    node.process.terminate()
    print(node.log.result(), end="", file=sys.stderr)


def measure(arguments: list[str], lengths: list[int]) -> bool:
    """NVML charges decode for the pool of prefill's that it maps. So decode's share is what else the cards gained."""
    pynvml.nvmlInit()
    empty, command = used_on_cards(), [*SNUG, "plan", *arguments, "--json", "--role"]
    planners = [subprocess.Popen([*command, role], stdout=subprocess.PIPE) for role in ("prefill", "decode")]
    with two_nodes(*arguments) as (prefill, decode):
        try:
            prefill_plan, decode_plan = (json.loads(planner.communicate()[0])["memory"] for planner in planners)
            prefill_peaks, decode_peaks = Peaks(prefill.process.pid), Peaks(decode.process.pid)
            charged, ready = eventually(lambda: decode_peaks.gpu), used_on_cards()
            checks = [hand_over(prefill, decode, length // PAGE_SIZE) for length in lengths for _ in range(REPEATS)]
            used = used_on_cards()  # Neither torch nor UCX gives memory back, so this is the peak.
        finally:
            stop(prefill)
            time.sleep(1)  # for the driver to take its memory back
            alone = used_on_cards()
            stop(decode)
    pool = prefill_plan["device"]["items"]["kv_cache"]
    print(
        f"Since both were ready, the cards gained {(used - ready) // MIB} MiB. NVML's figure for decode went from "
        f"{charged // MIB} to {decode_peaks.gpu // MIB} MiB, and prefill's pool is {pool // MIB} MiB. "
        f"With prefill gone, {(alone - empty) // MIB} MiB were in use."
    )
    checks += [
        within("prefill, device", prefill_peaks.gpu, prefill_plan["device"]),
        within("decode, device", used - empty - prefill_peaks.gpu, decode_plan["device"]),
        within("prefill, host", prefill_peaks.host, prefill_plan["host"]),
        within("decode, host", decode_peaks.host, decode_plan["host"]),
    ]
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
