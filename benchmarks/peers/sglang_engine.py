"""SGLang's `Engine`, with its fastest settings that need no compiled package."""

import argparse
import os
import time
from functools import partial
from typing import Any

from generations import LARGE_BATCH, Times, draw_weights, measure, routed_prompt, show_routing
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader import loader

from snugllm.cli.bench.stopwatch import Generate, Tokens

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "moe_runner_backend": "triton",
    "bf16_gemm_backend": "gemv",
    "sampling_backend": "flashinfer",
    "cuda_graph_bs_decode": [1, LARGE_BATCH],
    "disable_prefill_cuda_graph": True,
    "disable_radix_cache": True,  # Fresh prompts would only pay for it.
    "max_total_tokens": 49152,
    "mem_fraction_static": 0.88,
    "log_level": "warning",
}


def _watch_routing(scheduler: Scheduler) -> None:
    """Show the routing of the next prompt."""
    routers = [each for each in scheduler.tp_worker.model_runner.model.modules() if isinstance(each, TopK)]
    chosen = []

    def note(_router: TopK, _inputs: object, output: Any) -> None:
        chosen.append(output.topk_ids.cpu())
        if len(chosen) == len(routers):
            show_routing("SGLang", chosen)

    for router in routers:
        router.register_forward_hook(note)


def _schedule(*args: Any) -> None:
    """SGLang's own random weights are within 0.001 and have one seed, norms too, which need not spread routing."""
    loader.initialize_dummy_weights = draw_weights
    Scheduler.watch_routing = _watch_routing
    run_scheduler_process(*args)


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(_schedule)


def _generator(engine: Engine, **sampling: float) -> Generate:
    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        params = {"max_new_tokens": new_tokens, "ignore_eos": True, **sampling}
        answers = [result["output_ids"] for result in engine.generate(input_ids=prompts, sampling_params=params)]
        assert all(len(answer) == new_tokens for answer in answers)
        return answers

    return generate


def run(folder: str, args: argparse.Namespace) -> Times:
    os.environ.setdefault("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED", "1")
    start = time.perf_counter()
    with _Engine(model_path=folder, attention_backend=args.sglang_attention, **SETTINGS) as engine:
        print(f"SGLang was ready in {time.perf_counter() - start:.1f} s, with {args.sglang_attention} attention")
        times = measure(partial(_generator, engine), args)
        generate = _generator(engine, temperature=0)
        prompt = routed_prompt(generate, args)
        engine.collective_rpc("watch_routing")
        generate([prompt], 1)
    return times
