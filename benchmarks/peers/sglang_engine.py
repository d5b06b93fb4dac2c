"""This is SGLang's `Engine`, with its fastest settings that need no compiled package."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import sglang
from engine import CACHED_TOKENS, Engine, Sampling, Setup, Tokens, obey
from sglang.srt.entrypoints.engine import Engine as TheirEngine
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.model_loader import loader

from peers.weights import draw_weights

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "attention_backend": "flashinfer",
    "moe_runner_backend": "triton",
    "bf16_gemm_backend": "gemv",
    "sampling_backend": "flashinfer",
    "disable_prefill_cuda_graph": True,
    "disable_radix_cache": True,  # Fresh prompts would only pay for it.
    "max_total_tokens": CACHED_TOKENS,
    "mem_fraction_static": 0.88,
    "log_level": "warning",
}


def _watch_routing(scheduler: Scheduler, path: str) -> None:
    """Write the routing of the next prompt to a file."""
    routers = [each for each in scheduler.tp_worker.model_runner.model.modules() if isinstance(each, TopK)]
    chosen = []

    def note(_router: TopK, _inputs: object, output: Any) -> None:
        chosen.append(output.topk_ids.tolist())
        if len(chosen) == len(routers):
            Path(path).write_text(json.dumps(chosen))

    for router in routers:
        router.register_forward_hook(note)


def _schedule(*args: Any) -> None:
    """SGLang's own random weights are within 0.001 and have one seed, norms too, which need not spread routing."""
    loader.initialize_dummy_weights = draw_weights
    Scheduler.watch_routing = _watch_routing
    run_scheduler_process(*args)


class _WithOurWeights(TheirEngine):
    run_scheduler_process_func = staticmethod(_schedule)


class Sglang(Engine):
    def __init__(self, setup: Setup) -> None:
        os.environ.setdefault("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED", "1")
        self._settings = SETTINGS | {"cuda_graph_bs_decode": sorted({1, *setup.batches})} | dict(setup.options)
        self._engine = _WithOurWeights(model_path=setup.folder, **self._settings)

    def describe(self) -> str:
        return f"SGLang {sglang.__version__}, with {self._settings['attention_backend']} attention,"

    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        params = {"max_new_tokens": new_tokens, "ignore_eos": True, **sampling}
        return [result["output_ids"] for result in self._engine.generate(input_ids=prompts, sampling_params=params)]

    def routing(self, prompt: list[int]) -> list[Tokens]:
        with tempfile.NamedTemporaryFile() as file:
            self._engine.collective_rpc("watch_routing", path=file.name)
            self.generate([prompt], 1, {})
            return json.load(file)


if __name__ == "__main__":
    obey(Sglang)
