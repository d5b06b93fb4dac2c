"""Decode rate and time to first token of Snug and transformers, on the Qwen3-30B-A3B shape in bf16.

    python benchmarks/end_to_end.py

It needs a GPU with 80 GB and no network: weights are random. docs/performance.md has the method.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
import triton
from shapes import MODELS
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from snugllm import LLM, SamplingParams

Generate = Callable[[list[list[int]], int], object]  # prompts, and new tokens for each
Figures = dict[str, float]

PROMPT, NEW, LONG_PROMPT, LARGE_BATCH = 128, 128, 4096, 64
SINGLE, BATCHED, FIRST = "batch 1, tok/s", f"batch {LARGE_BATCH}, tok/s", "first token, ms"
SHAPE = MODELS["Qwen3-30B-A3B"]
VOCAB = SHAPE["vocab_size"]


def seconds(generate: Generate, batch: int, length: int, new_tokens: int, repeats: int) -> float:
    """The median over fresh prompts, so that no prefix cache helps."""
    times = []
    for _ in range(repeats):
        prompts = [random.choices(range(VOCAB), k=length) for _ in range(batch)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(prompts, new_tokens)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def decode_rate(generate: Generate, batch: int, repeats: int) -> float:
    seconds(generate, batch, PROMPT, 4, repeats=1)
    whole, prefill = (seconds(generate, batch, PROMPT, new, repeats) for new in (NEW + 1, 1))
    return batch * NEW / (whole - prefill)


def measure(generate: Generate, repeats: int) -> Figures:
    seconds(generate, 1, LONG_PROMPT, 1, repeats=1)
    return {
        SINGLE: decode_rate(generate, 1, repeats),
        BATCHED: decode_rate(generate, LARGE_BATCH, repeats),
        FIRST: 1000 * seconds(generate, 1, LONG_PROMPT, 1, repeats),
    }


def run_snug(config: Qwen3MoeConfig, repeats: int, shared_memory: int | None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        start = time.perf_counter()
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, shared_memory=shared_memory)
        print(f"Snug was ready in {time.perf_counter() - start:.1f} s, with {llm.plan.limits}")

    def generate(prompts: list[list[int]], new_tokens: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)

    compiled: list[object] = []
    with llm, triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda **event: compiled.append(event["src"])
        figures = measure(generate, repeats)
    print(f"Kernels compiled or loaded after ready: {len(compiled)}")
    return figures


@torch.no_grad()
def run_transformers(config: Qwen3MoeConfig, repeats: int) -> dict[str, Figures]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():  # as --load-format dummy makes them
        if "norm" in name:
            parameter.fill_(1)
        else:
            small = "lm_head" in name or name.endswith("mlp.gate.weight")
            parameter.normal_(0, 4 if "embed" in name else 0.02 if small else 0.01)

    def generate(prompts: list[list[int]], new_tokens: int) -> object:
        tokens = torch.tensor(prompts, device="cuda")
        return model.generate(tokens, do_sample=False, max_new_tokens=new_tokens, pad_token_id=VOCAB - 1)

    model.set_experts_implementation("grouped_mm")
    figures = {"transformers, grouped_mm": measure(generate, repeats)}
    # It copies an expert's weights for every token, so only a single short prompt fits.
    model.set_experts_implementation("batched_mm")
    return figures | {"transformers, batched_mm": {SINGLE: decode_rate(generate, 1, repeats)}}


def show(name: str, figures: Figures) -> Figures:
    print(f"{name:28}", *(f"{column}: {figure:<8.1f}" for column, figure in figures.items()), flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shared-memory", type=int, help="also run Snug with its tiles capped to this many bytes")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    args = parser.parse_args()
    random.seed(0)
    config = Qwen3MoeConfig.from_dict(SHAPE | {"num_hidden_layers": args.layers})
    versions = (f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers))
    print(torch.cuda.get_device_name(), *versions, sep=", ")

    ours = show("Snug", run_snug(config, args.repeats, None))
    if args.shared_memory:
        show(f"Snug, {args.shared_memory} bytes", run_snug(config, args.repeats, args.shared_memory))
    if not args.no_peer:
        gc.collect()
        best = max(show(name, figures)[SINGLE] for name, figures in run_transformers(config, args.repeats).items())
        print(f"At batch 1, Snug decodes {ours[SINGLE] / best:.1f} times as fast as transformers' best.")


if __name__ == "__main__":
    main()
