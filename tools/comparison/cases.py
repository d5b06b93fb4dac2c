"""This is the list of what is recorded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.comparison.case import Case
from tools.comparison.models import real_size_configs, small_checkpoints

_GPUS = ("h100", "rtx-4090")

# The caps keep a plan from depending on what this machine has free. A step is shorter than the longest prompt.
_ON_CPU = {
    "device": "cpu",
    "cpu_threads": 1,
    "host_memory": "3GiB",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,
    "kv_cache_tokens": 1024,
}
_LARGE_HOST = {"host_memory": "1024GiB"}
_EIGHT_H200 = {"gpu": "h200", "tensor_parallel_size": 8, "max_model_len": 32768}

# Each is a config of `real_size_configs`, and options.
_DEPLOYMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "one-gpu": ("Qwen3-30B-A3B", {"gpu": "h100", "attention_backend": "triton"}),
    "some-experts-in-ram": ("Qwen3-30B-A3B", {"gpu": "rtx-4090"}),
    "cudnn": ("Qwen3-30B-A3B", {"gpu": "h100", "attention_backend": "cudnn"}),
    "flashinfer": ("Qwen3-30B-A3B", {"gpu": "h100", "attention_backend": "flashinfer"}),
    "three-ranks": ("Qwen3-30B-A3B", {"gpu": "rtx-4090", "tensor_parallel_size": 3, "kv_cache_dtype": "fp8"}),
    "all-experts-in-ram": ("GLM-4.7-FP8", {"gpu": "rtx-4090", "gpu_experts": 0}),
    "whole-experts": ("GLM-4.7-FP8", {"gpu": "h100", "tensor_parallel_size": 8, "enable_expert_parallel": True}),
    "prefill-node": ("DeepSeek-V3", _EIGHT_H200 | {"role": "prefill"}),
    "decode-node": ("DeepSeek-V3", _EIGHT_H200 | {"role": "decode"}),
    "too-small": ("DeepSeek-V3", {"gpu": "rtx-4090", "host_memory": "64GiB"}),
    "two-nodes": ("Kimi-K2-int4", {"gpu": "h100", "tensor_parallel_size": 16, "attention_backend": "triton"}),
}

# Compiling takes about a minute for each case. Between them, these have both kinds of attention, bf16, fp8 and int4.
_ALWAYS_COMPILED = ("one-gpu", "all-experts-in-ram", "two-nodes")


def list_cases(models: Path, *, configs: Path | None, compile_all: bool) -> Iterator[Case]:
    """Yield every case, and make in `models` the checkpoints that it lacks."""
    checkpoints = small_checkpoints(models)
    for name, folder in checkpoints.items():
        on_cpu = _ON_CPU | {"skip_tokenizer_init": True}
        for dtype in ("float32", "bfloat16"):
            yield Case("logits", name=f"{name}/{dtype}", model=str(folder), options=on_cpu | {"dtype": dtype})
        yield Case("plans", name=f"{name}/cpu", model=str(folder), options=on_cpu)

    for_gpus: dict[str, tuple[Path, dict[str, Any]]] = {}
    for name, folder in checkpoints.items():
        for gpu in _GPUS:
            for_gpus[f"{name}/{gpu}"] = (folder, {"gpu": gpu, "dtype": "bfloat16"})
    real_size = real_size_configs(models)
    for name, (config, options) in _DEPLOYMENTS.items():
        for_gpus[name] = (real_size[config], options)
    if configs is not None:
        for file in sorted(configs.glob("*.json")):
            for_gpus[f"configs/{file.stem}"] = (file.resolve(), _EIGHT_H200)

    for name, (model, options) in for_gpus.items():
        options = _LARGE_HOST | {"skip_tokenizer_init": True} | options
        yield Case("plans", name=name, model=str(model), options=options)
        if compile_all or name in _ALWAYS_COMPILED:
            yield Case("compiled", name=name, model=str(model), options=options)
