"""transformers' `generate`, without `torch.compile`, and with the faster of its two kinds of experts."""

import argparse
from functools import partial

import torch
from generations import GREEDY, Decode, Times, draw_weights, measure
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from snugllm.cli.bench.stopwatch import Generate, Tokens


def _generator(model: PreTrainedModel, **sampling: float) -> Generate:
    settings = {"do_sample": True, "top_k": 0, **sampling} if sampling["temperature"] else {"do_sample": False}

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        tokens = torch.tensor(prompts, device="cuda")
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new_tokens, **settings)
        return tokens[:, -new_tokens:].tolist()

    return generate


def run(folder: str, args: argparse.Namespace) -> Times:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    draw_weights(model)
    model.set_experts_implementation("grouped_mm")
    times = measure(partial(_generator, model), args)
    # It copies an expert's weights for every token, so only a single short prompt fits.
    model.set_experts_implementation("batched_mm")
    single = measure(partial(_generator, model), args, [Decode(1, GREEDY)])
    return times | {name: min(seconds, times[name]) for name, seconds in single.items()}
