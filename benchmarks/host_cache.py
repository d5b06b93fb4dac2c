"""Time a long prompt that comes back from RAM, and the decode steps beside which pages are saved.

    python benchmarks/host_cache.py Qwen3-30B-A3B --gpu-memory 24GiB
    python benchmarks/host_cache.py Qwen3-30B-A3B

It needs a GPU. Weights are random, and the pool holds one such prompt.
"""

import argparse
import random
import statistics
import tempfile
import time
from unittest import mock

from shapes import MODELS, save_config

from snugllm import LLM
from snugllm.cli.bench.stopwatch import generator
from snugllm.spec.messages import Job
from snugllm.spec.step import Step, StepResult

PROMPT = 32000
POOL = 32768
STEPS = 320


def first_token_seconds(llm: LLM, prompt: list[int]) -> float:
    start = time.perf_counter()
    generator(llm)([prompt], 1)
    return time.perf_counter() - start


def show_decode(llm: LLM) -> None:
    """The last prompt's pages are next in line to be evicted, so this answer's first steps save them."""
    scheduler = llm.engine.scheduler
    complete = scheduler.complete
    seconds: dict[bool, list[float]] = {True: [], False: []}  # by whether the step saved pages

    def noting(step: Step, result: StepResult) -> object:
        seconds[bool(step.saves)].append(result.seconds)
        return complete(step, result)

    llm.engine.submit(Job(2**32, [0], STEPS))
    llm.engine.step()
    llm.engine.step()
    with mock.patch.object(scheduler, "complete", noting):
        while not llm.engine.idle:
            llm.engine.step()
    saving, plain = (statistics.mean(seconds[saves]) for saves in (True, False))
    print(f"{len(seconds[True])} steps that save take {1000 * saving:.3f} ms each, and the others {1000 * plain:.3f}.")
    print(f"  So decode runs at {plain / saving:.3f} of its speed.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--gpu-memory")
    args = parser.parse_args()
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "kv_cache_tokens": POOL}
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        start = time.perf_counter()
        llm = LLM(folder, gpu_memory=args.gpu_memory, **options)
    plan = llm.plan
    print(f"Ready in {time.perf_counter() - start:.0f} s: {plan.gpu_experts} experts on the GPU, {plan.limits}")
    first, second = (random.choices(range(plan.model.vocab_size), k=PROMPT) for _ in range(2))
    computed = min(first_token_seconds(llm, prompt) for prompt in (first, second))
    show_decode(llm)
    returned = statistics.median(first_token_seconds(llm, prompt) for prompt in (first, second, first))
    assert llm.counters.cached_tokens == 3 * (PROMPT - 16)
    on_gpu = first_token_seconds(llm, first)
    print(f"The first token takes {computed:.3f} s if computed, {returned:.3f} from RAM and {on_gpu:.3f} from the GPU.")
    print(f"  So RAM is {computed / returned:.1f} times as fast as computing.")


if __name__ == "__main__":
    main()
