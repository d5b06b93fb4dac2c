"""The plan against the GPU memory that a process takes, as NVML reads it, under the worst load that it allows.

    python benchmarks/memory.py

It needs a GPU with 80 GB, 64 GiB of RAM and nvidia-ml-py. Weights are random. docs/performance.md has the method.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from peaks import Peaks
from shapes import MODELS, save_config, save_drafter_config

from snugllm import LLM, SamplingParams
from snugllm.spec.sizes import MIB

NEW = 3
HEAVY = SamplingParams(top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=20, max_tokens=NEW, ignore_eos=True)
SCORED = SamplingParams(**vars(HEAVY) | {"prompt_logprobs": 20})
CONTEXT = 40960


def worst_load(llm: LLM) -> None:
    limits = llm.plan.limits
    longest, seqs, step = limits.max_model_len - NEW, limits.max_num_seqs, limits.max_num_batched_tokens

    def send(*requests: tuple[int, SamplingParams]) -> None:
        prompts = [{"prompt_token_ids": random.choices(range(1000), k=length)} for length, _ in requests]
        llm.generate(prompts, [params for _, params in requests])

    # Every slot is in use during the largest steps of the longest prompt.
    send(*[(2, HEAVY)] * (seqs - 1), (longest, SCORED))
    # More tokens than the pool holds, in spans of many lengths.
    share = min(longest, 3 * limits.kv_cache_tokens // seqs)
    send(*((random.randint(share // 2, share), HEAVY) for _ in range(seqs)))
    for length in (1, 16, 17, 511, step):
        send(*[(min(length, longest), SCORED)] * max(1, min(seqs, step // length)))
    if limits.drafts:
        most_drafts(llm)
    assert llm.counters.prompt_tokens > limits.kv_cache_tokens


def most_drafts(llm: LLM) -> None:
    """Fill the largest bucket of each number of drafts, whatever they gain."""
    params = SamplingParams(**vars(HEAVY) | {"max_tokens": 40, "logit_bias": {1: 1.0}})
    for drafts, rows in llm.plan.limits.rows_by_drafts.items():
        with mock.patch.object(llm.engine.scheduler.draft_policy, "choose", return_value=drafts):
            llm.generate([{"prompt_token_ids": [1, 2] * 8}] * rows, params)
    assert llm.counters.draft_tokens


def plan_without_gpu(llm: LLM, folder: Path, drafter: dict[str, str]) -> subprocess.Popen[bytes]:
    gpu = llm.plan.gpu
    (folder / "gpu.json").write_text(json.dumps(vars(gpu) | {"memory_mib": gpu.memory // MIB}))
    machine = ["--gpu", folder / "gpu.json", "--host-memory", str(llm.plan.host.capacity)]
    machine += ["--speculative-config", json.dumps(drafter)]
    if offload := llm.plan.placement.offload:  # It came from this host's speeds.
        machine += ["--stream-threshold", str(offload.stream_threshold)]
    command = [sys.executable, "-m", "snugllm", "plan", folder, *machine, "--load-format", "dummy", "--json"]
    return subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE)


def measure(name: str, gpu_memory: str | None, method: str, folder: Path) -> None:
    save_config(name, folder, max_position_embeddings=CONTEXT, num_nextn_predict_layers=1)
    drafter = {"method": method}
    if method in ("eagle3", "dflash"):
        save_drafter_config(name, method, folder / "drafter")
        drafter["model"] = str(folder / "drafter")
    peaks, compiled = Peaks(os.getpid()), []
    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, gpu_memory=gpu_memory, speculative_config=drafter)
    absent = plan_without_gpu(llm, folder, drafter)
    triton.knobs.compilation.listener = lambda **event: compiled.append(event["src"])
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    worst_load(llm)

    ledger, workspace = llm.plan.device, torch.cuda.max_memory_allocated() - resident
    ran = {key: binary.metadata.shared for key, binary in llm.engine.runner.dispatcher.launcher.binaries.items()}
    foreseen = [each["shared_memory"] for each in json.loads(absent.communicate()[0])["launches"] if "tile" in each]
    allowances = sum(size for line, size in ledger.items.items() if line.endswith("allowance"))
    print(
        f"{name}, {gpu_memory or 'uncapped'}, {llm.plan.gpu_experts} experts on the GPU, {llm.plan.limits}\n"
        f"  peak {peaks.gpu // MIB} of {ledger.total // MIB} MiB planned ({peaks.gpu / ledger.total:.1%})\n"
        f"  workspace {workspace // MIB} of {ledger.items['workspace'] // MIB} MiB; "
        f"allowances {allowances // MIB} MiB\n"
        f"  {len(ran)} launches, {len(compiled)} compiled after ready; shared memory as planned without a GPU: "
        f"{[ran[key] for key in llm.plan.launches] == foreseen}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, help="by default three, each in a process of its own")
    parser.add_argument("--gpu-memory")
    parser.add_argument("--drafter", choices=["none", "ngram", "mtp", "eagle3", "dflash"], default="none")
    args = parser.parse_args()
    if args.model:
        random.seed(0)
        with tempfile.TemporaryDirectory() as folder:
            return measure(args.model, args.gpu_memory, args.drafter, Path(folder))
    for name in ("Qwen3-30B-A3B", "GLM-4.7-Flash", "Qwen3-30B-A3B-FP8"):
        for cap in ([], ["--gpu-memory", "24GiB"]):
            subprocess.run([sys.executable, __file__, name, *cap], check=True)
    return None


if __name__ == "__main__":
    main()
