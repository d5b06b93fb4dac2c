"""One rank of several, over Gloo. Each runs the whole engine on the same requests, and so takes the same steps."""

import sys
from functools import partial
from pathlib import Path

import torch

from snugllm import LLM, startup
from tests.support.parity import exercise

if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), *map(int, sys.argv[2:4])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    startup.unserved, startup.Engine = lambda _: None, partial(startup.Engine, rank=rank)
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512, "tensor_parallel_size": ranks}
    for name in sys.argv[4:]:
        with LLM(folder / name, device="cpu", skip_tokenizer_init=True, **limits) as llm:
            result = llm.plan.placement.whole_experts, exercise(llm, [1, 40], new_tokens=2)
        torch.save(result, folder / name / f"rank{rank}.pt")
