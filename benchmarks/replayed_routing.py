"""Time decoding with a third of the experts on the GPU, on granite's routing in a larger shape.

    python benchmarks/replayed_routing.py routing.npz

routing.py records the file. The model has granite's 24 layers of 32 experts, with the widths of Qwen3-30B-A3B and
random weights. Its routers run, and their choices and guesses are then replaced with the recorded ones.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from routing import EXPERTS, Recorded
from shapes import save_config

from snugllm import LLM
from snugllm.cli.bench.stopwatch import generator
from snugllm.engine.startup.sequence import Startup
from snugllm.kernels.experts.route import Routing
from snugllm.model.batch import Batch
from snugllm.model.blocks import moe
from snugllm.model.experts.host import HostExperts
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB

ON_GPU = 11
OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "host_cache": 0, "gpu_memory_utilization": 1.0}
LIMITS = {"kv_cache_tokens": 4096, "max_num_seqs": 1, "max_num_batched_tokens": 1}


@contextmanager
def replaying(recorded: Recorded) -> Iterator[None]:
    """Give the token at each position the routing of that step. A guess has the input of the call before it."""
    chosen, guessed = (torch.from_numpy(each).cuda().transpose(0, 1).contiguous() for each in recorded)
    route = moe._Router.__call__
    last_input = None

    def replayed(router: Any, batch: Batch, x: torch.Tensor) -> Routing:
        nonlocal last_input
        routing = route(router, batch, x)
        if not x.is_meta:
            host: Any = batch.host_experts
            layer = host._routers.index(router)
            is_guess = last_input is x
            last_input = x
            torch.index_select((guessed if is_guess else chosen)[layer], 0, batch.inputs.positions, out=routing.experts)
        return routing

    with mock.patch.object(moe._Router, "__call__", replayed):
        yield


def _guess_nothing(*_: object) -> None:
    """Stand in for `HostExperts._guess`."""


def decode_rate(folder: str, tokens: int, *, guesses: bool, caches: bool, **memories: int) -> float:
    without_guesses = mock.patch.object(HostExperts, "_guess", _guess_nothing)
    with nullcontext() if guesses else without_guesses, LLM(folder, **OPTIONS, **LIMITS, **memories) as llm:
        plan = llm.plan
        assert (plan.gpu_experts, plan.caches_experts) == (ON_GPU, caches)
        start = time.perf_counter()
        generator(llm)([[0]], tokens)
        rate = tokens / (time.perf_counter() - start)
    print(f"{'Cached' if caches else 'Held once'}, {'with' if guesses else 'no'} guesses: {rate:.1f} tokens/s")
    print(f"  {plan.speeds}", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--model", default="Qwen3-30B-A3B")
    args = parser.parse_args()
    recorded = Recorded.load(args.path, "held-out")
    tokens, layers, _ = recorded.chosen.shape
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, layers, num_experts=EXPERTS)
        fixed = Startup(folder, Options.parse(**OPTIONS, **LIMITS, gpu_experts=ON_GPU)).plan
        one_of_each_layer = fixed.host.items["experts"] // (EXPERTS - ON_GPU)
        roomy = {"gpu_memory": fixed.device.total + one_of_each_layer // 2}
        tight = roomy | {"host_memory": fixed.host.total + GIB}
        with replaying(recorded):
            base = decode_rate(folder, tokens, guesses=False, caches=False, **tight)
            guessing = decode_rate(folder, tokens, guesses=True, caches=False, **tight)
            cached = decode_rate(folder, tokens, guesses=True, caches=True, **roomy)
    print(f"Over {tokens:,} tokens, guesses give {guessing / base:.3f}, and the cache with them {cached / base:.3f}.")


if __name__ == "__main__":
    main()
