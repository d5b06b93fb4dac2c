"""Time a model's first layers in a short context and in a long one, for decode and for prefill.

    python benchmarks/long_contexts.py DeepSeek-V3.2 --layers 11

It needs a GPU with room for those layers and their cache. Weights are random. docs/performance.md has the method.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from ram import best_bandwidth
from shapes import MODELS, save_config

from snugllm import LLM
from snugllm.cli.bench.profile import seconds_by_part
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.engine.startup.forecast import Forecast
from snugllm.engine.startup.sequence import Startup
from snugllm.kernels.roofline import Roofline
from snugllm.planner.floors import Demands
from snugllm.planner.plan import Plan
from snugllm.spec.options import Options
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE, PENDING, Span, Step

STEPS = 32
_SHOWN_KERNELS = 8


@torch.inference_mode()
def fill_cache(llm: LLM) -> None:
    """Draw what each page holds, since computing the prompts of the long requests would take minutes."""
    for held in llm.engine.runner.program.stores.values():
        for rows in held.rows.split(4096):
            rows.copy_(torch.randn_like(rows, dtype=torch.bfloat16))


@torch.inference_mode()
def decode_seconds(llm: LLM, batch: int, context: int) -> float:
    """Return the time of a step, with the host one step ahead. Requests have their own pages, scattered at random."""
    runner = llm.engine.runner
    pages_each = ceil_div(context + STEPS + 1, PAGE_SIZE)
    pages = random.sample(range(llm.plan.limits.pages), batch * pages_each)

    def span(slot: int, position: int) -> Span:
        is_first = position == context
        first_page = 0 if is_first else position // PAGE_SIZE
        own = pages[slot * pages_each + first_page : slot * pages_each + position // PAGE_SIZE + 1]
        token = random.randrange(llm.plan.model.vocab_size) if is_first else PENDING
        return Span(slot, slot, position, [token], own, Sampling(seed=slot), samples=True, first_page=first_page)

    first, *later = (Step([span(slot, context + index) for slot in range(batch)]) for index in range(STEPS + 1))
    wait = runner.launch(first)
    wait()
    start = time.perf_counter()
    for step in later:
        following = runner.launch(step)
        wait()
        wait = following
    wait()
    return (time.perf_counter() - start) / STEPS


def rate(llm: LLM, name: str, tokens: int, seconds: Callable[[], float], floor: float, repeats: int) -> float:
    """Print the tokens a second of some work, and the kernels that its time goes to."""
    parts = seconds_by_part(llm, seconds)
    median = statistics.median(seconds() for _ in range(repeats))
    largest = sorted(parts, key=parts.__getitem__, reverse=True)[:_SHOWN_KERNELS]
    print(f"{name}: {tokens / median:,.0f} tokens/s, {floor / median:.0%} of the floor")
    print(" ", ", ".join(f"{kernel} {parts[kernel] / sum(parts.values()):.0%}" for kernel in largest), flush=True)
    return tokens / median


def with_best_ram(plan: Plan) -> Plan:
    if not plan.speeds:
        return plan
    return replace(plan, speeds=replace(plan.speeds, ram=best_bandwidth(plan.speeds.ram)))


def compare(llm: LLM, args: argparse.Namespace, roofline: Roofline) -> None:
    demands = Demands.of(with_best_ram(llm.plan))
    stopwatch = Stopwatch(generator(llm), llm.plan.model.vocab_size)
    measure = partial(rate, llm, repeats=args.repeats)
    prefills = [
        measure(
            f"Prefill of {each:,}", each, partial(stopwatch.seconds, 1, each), demands.prefill(roofline, each).seconds
        )
        for each in args.prompts
    ]
    fill_cache(llm)
    decodes = [
        measure(
            f"Decode of {args.batch} at {each:,}",
            args.batch,
            partial(decode_seconds, llm, args.batch, each),
            demands.decode(roofline, args.batch, each).seconds,
        )
        for each in args.contexts
    ]
    print(f"Last over first: {prefills[-1] / prefills[0]:.2f} in prefill, {decodes[-1] / decodes[0]:.2f} in decode")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 131072], metavar="TOKENS")
    parser.add_argument("--prompts", type=int, nargs="+", default=[8192, 65536], metavar="TOKENS")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="keyword arguments of the LLM")
    args = parser.parse_args()

    roofline = Roofline.measure("cuda")
    torch.cuda.empty_cache()
    longest = round_up(max(*args.contexts, *args.prompts) + STEPS + 1, PAGE_SIZE)
    sizes = {"max_model_len": longest, "max_num_seqs": args.batch, "kv_cache_tokens": args.batch * longest}
    options = {"load_format": "dummy", "skip_tokenizer_init": True, **sizes, **args.options}
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        expected = Forecast.of_memory(args.model, Startup(folder, Options.parse(**options)).deployment).speed
        with LLM(folder, **options) as llm:
            plan = llm.plan
            print(f"{args.model}, {len(plan.model.layers)} layers, {plan.gpu_experts} experts of each on the GPU")
            print(f"The {plan.gpu.name} {roofline}.")
            print(
                f"The plan expects {expected.decode.tokens:,.0f} tokens/s of one request's decode in a short context."
            )
            compare(llm, args, roofline)


if __name__ == "__main__":
    main()
