"""Decode and prefill with experts in host memory, against the bandwidths of RAM and of the bus in the same run.

    python benchmarks/offloading.py Qwen3-30B-A3B --gpu-experts 0
    python benchmarks/offloading.py GLM-4.7-FP8 --layers 20 --gpu-experts 0
    python benchmarks/offloading.py Qwen3-30B-A3B --gpu-memory 24GiB

It needs a GPU and about 70 GiB of RAM. Weights are random. docs/performance.md has the method.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
from ram import best_bandwidth
from shapes import MODELS, save_config

from snugllm import LLM
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.kernels import native
from snugllm.kernels.roofline import least_seconds
from snugllm.spec.sizes import GIB, format_size

PROMPT, NEW, LONG_PROMPT, ROUNDS = 16, 48, 8192, 3


def measure(llm: LLM) -> None:
    plan, experts = llm.plan, llm.engine.runner.program.weights.arena.regions["experts"].tensor()
    piece = torch.empty_like(experts[: GIB // 4], device="cuda")
    stopwatch = Stopwatch(generator(llm), plan.model.vocab_size)  # Tokens are drawn, so that no loop helps.
    stopwatch.seconds(1, LONG_PROMPT, 2)
    ram = best_bandwidth(plan.speeds.ram)
    bus, decodes, prefills = 0.0, [], []
    for _ in range(ROUNDS):
        bus = max(bus, len(piece) / least_seconds(lambda: piece.copy_(experts[: len(piece)]), "cuda"))
        prefills.append(stopwatch.seconds(1, LONG_PROMPT))
        decodes.append(1 / stopwatch.step_seconds(1, PROMPT, NEW))
    decode, prefill, floor = statistics.median(decodes), statistics.median(prefills), ram / plan.reads.host
    print(
        f"  RAM reads {ram / 1e9:.1f} GB/s, and the bus copies {bus / 1e9:.1f}; the planner saw {plan.speeds}\n"
        f"  batch 1: {decode:.1f} tokens/s, {decode / floor:.0%} of the floor of {floor:.1f}\n"
        f"  batch 16: {16 / stopwatch.step_seconds(16, PROMPT, 8):.1f} tokens/s\n"
        f"  {LONG_PROMPT} tokens: {prefill:.2f} s, {len(experts) / prefill / bus:.0%} of the copy rate",
        flush=True,
    )
    threshold = plan.placement.offload.stream_threshold
    below, at = (stopwatch.seconds(1, tokens) for tokens in (threshold - 1, threshold))
    print(f"  at the threshold of {threshold} tokens, the CPU takes {below:.2f} s and streaming {at:.2f} s")
    if mover := llm.engine.runner.program.host.mover:
        print(f"  {mover.swaps} swaps in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--gpu-experts", type=int)
    parser.add_argument("--gpu-memory")
    parser.add_argument("--host-memory")
    parser.add_argument("--cpu-threads", type=int)
    options = vars(parser.parse_args())
    name, layers = options.pop("model"), options.pop("layers")
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        save_config(name, folder, layers)
        start = time.perf_counter()
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=2 * LONG_PROMPT, **options)
    print(
        f"{name}, {len(llm.plan.model.layers)} layers, {llm.plan.gpu_experts} experts of each on the GPU, "
        f"{format_size(llm.plan.host.items['experts'])} in RAM, {native.threads()} threads of {native.paths()[0]}; "
        f"ready in {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    measure(llm)


if __name__ == "__main__":
    main()
