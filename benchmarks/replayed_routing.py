"""Time decoding with a third of the experts on the GPU, on granite's routing in a larger shape.

    python benchmarks/replayed_routing.py routing.npz

routing.py records the file. The model has granite's 24 layers of 32 experts, with the widths of Qwen3-30B-A3B and
random weights. Its routers run, and their choices and guesses are then replaced with the recorded ones.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from routing import EXPERTS, Recorded
from shapes import save_config

from snugllm import LLM
from snugllm.engine.startup.sequence import Startup
from snugllm.kernels.experts.route import Routing
from snugllm.model.batch import Batch
from snugllm.model.blocks import moe
from snugllm.model.experts.host import HostExperts
from snugllm.spec.messages import Job
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB

ON_GPU = 11
_TURN = 64  # steps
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


def decode_rates(llms: Sequence[LLM], tokens: int) -> list[float]:
    """Give each engine one long answer, and step them in turns, since a host's RAM may vary in speed."""
    seconds = [0.0] * len(llms)
    for llm in llms:
        llm.engine.submit(Job(0, [0], tokens))
    for _ in range(0, tokens, _TURN):
        for index, llm in enumerate(llms):
            start = time.perf_counter()
            for _ in range(_TURN):
                llm.engine.step()
            torch.cuda.synchronize()
            seconds[index] += time.perf_counter() - start
    return [tokens / each for each in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--model", default="Qwen3-30B-A3B")
    parser.add_argument("--tokens", type=int, help="the most to replay")
    args = parser.parse_args()
    recorded = Recorded(*(each[: args.tokens] for each in Recorded.load(args.path, "held-out")))
    tokens, layers, _ = recorded.chosen.shape
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, layers, num_experts=EXPERTS)
        fixed = Startup(folder, Options.parse(**OPTIONS, **LIMITS, gpu_experts=ON_GPU)).plan
        one_of_each_layer = fixed.host.items["experts"] // (EXPERTS - ON_GPU)
        roomy = {"gpu_memory": fixed.device.total + one_of_each_layer // 2}
        tight = roomy | {"host_memory": fixed.host.total + GIB}
        with replaying(recorded):
            with mock.patch.object(HostExperts, "_guess", _guess_nothing):
                llms = [LLM(folder, **OPTIONS, **LIMITS, **tight)]
            llms += [LLM(folder, **OPTIONS, **LIMITS, **memories) for memories in (tight, roomy)]
            assert [(llm.plan.gpu_experts, llm.plan.caches_experts) for llm in llms] == [
                (ON_GPU, caches) for caches in (False, False, True)
            ]
            rates = decode_rates(llms, tokens)
    print(f"{tokens:,} tokens, {llms[-1].plan.speeds}")
    for name, rate in zip(("Held once, without guesses", "Held once", "Cached"), rates, strict=True):
        print(f"{name}: {rate:.1f} tokens/s ({rate / rates[0]:.3f})")


if __name__ == "__main__":
    main()
