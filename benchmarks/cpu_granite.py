"""Decode and prefill rates of granite on the CPU, in runs that alternate with llama.cpp's.

    python benchmarks/cpu_granite.py --llama-bench BUILD/bin/llama-bench --gguf granite-Q4_K_M.gguf

docs/performance.md has the method.
"""

import argparse
import json
import random
import statistics
import subprocess
from pathlib import Path

from snugllm import LLM
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.kernels import native
from snugllm.system.quotas import usable_cores

Rates = tuple[float, float]  # tokens a second, of prefill and of decode

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, NEW = 512, 128


def run_snug(stopwatch: Stopwatch) -> Rates:
    """On random tokens, as llama-bench takes."""
    return PROMPT / stopwatch.seconds(1, PROMPT), NEW / stopwatch.seconds(1, 1, NEW)


def run_llama_cpp(program: Path, gguf: Path, threads: int) -> Rates:
    settings = {"-m": gguf, "-p": PROMPT, "-n": NEW, "-t": threads, "-r": 1, "-o": "json"}
    command = [program, *(str(word) for pair in settings.items() for word in pair)]
    prefill, decode = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return prefill["avg_ts"], decode["avg_ts"]


def show(name: str, rates: Rates) -> Rates:
    print(f"{name:20} prefill {rates[0]:7.1f}  decode {rates[1]:6.2f} tokens/s", flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path, help="a file of the model, which both engines then read")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--path", choices=native.paths(), default=native.paths()[0])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")
    random.seed(0)
    native.use_path(args.path)
    limits = {"max_model_len": 1024, "kv_cache_tokens": 2048, "max_num_batched_tokens": PROMPT}
    runs: dict[str, list[Rates]] = {"Snug": [], "llama.cpp": []}
    with LLM(str(args.gguf or MODEL), device="cpu", dtype="bfloat16", cpu_threads=args.threads, **limits) as llm:
        stopwatch = Stopwatch(generator(llm, temperature=0), llm.plan.model.vocab_size)
        stopwatch.seconds(1, PROMPT, 4)  # llama-bench warms up too.
        for _ in range(args.rounds):
            runs["Snug"].append(show("Snug", run_snug(stopwatch)))
            if args.gguf:
                runs["llama.cpp"].append(show("llama.cpp", run_llama_cpp(args.llama_bench, args.gguf, args.threads)))
    medians = [
        show(f"{name}, median", tuple(map(statistics.median, zip(*rates, strict=True))))
        for name, rates in runs.items()
        if rates
    ]
    if args.gguf:
        prefill, decode = (ours / theirs for ours, theirs in zip(*medians, strict=True))
        print(f"Snug's prefill is {prefill:.2f} times as fast as llama.cpp's, and its decode {decode:.2f} times.")


if __name__ == "__main__":
    main()
