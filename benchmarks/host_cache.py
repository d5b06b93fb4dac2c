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
from typing import Any
from unittest import mock

from shapes import MODELS, save_config

from snugllm import LLM
from snugllm.cli.bench.stopwatch import generator
from snugllm.scheduler import ram_cache
from snugllm.spec.messages import Job
from snugllm.system import timing

PROMPT = 32000
POOL = 32768
TURN = 12  # steps
TURNS = 40


def first_token_seconds(llm: LLM, prompt: list[int]) -> float:
    return timing.seconds(generator(llm), [prompt], 1)


def show_decode(llm: LLM) -> None:
    """The last prompt's pages are next in line to be evicted, so this answer's steps save them.

    They may do so only in every other turn, since their times drift as the context grows and the experts settle.
    """
    engine = llm.engine
    save_ahead = ram_cache._Tier.save_ahead
    seconds: dict[bool, list[float]] = {True: [], False: []}  # by whether the turn saves pages
    saved = []

    def if_allowed(tier: Any, most: int) -> dict[int, int]:
        saves = save_ahead(tier, most) if may_save else {}
        saved.append(len(saves))
        return saves

    may_save = False
    engine.submit(Job(2**32, [0], (1 + TURNS) * TURN))
    with mock.patch.object(ram_cache._Tier, "save_ahead", if_allowed):
        for turn in range(1 + TURNS):
            may_save = turn % 2 == 1
            start = time.perf_counter()
            for _ in range(TURN):
                engine.step()
            if turn:
                seconds[may_save].append((time.perf_counter() - start) / TURN)
    while not engine.idle:
        engine.step()
    saving, plain = (statistics.median(seconds[saves]) for saves in (True, False))
    print(f"A step takes {1000 * plain:.3f} ms, and {1000 * saving:.3f} while {sum(saved):,} pages are being saved.")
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
