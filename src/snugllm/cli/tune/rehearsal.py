"""Typical steps through a model's first layers, with random weights, which give each launch inputs to be timed on."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugllm.cli.bench.profile import watching
from snugllm.engine.runner.base import Runner
from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.kernels.backend import TRITON
from snugllm.kernels.operation import Operation
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.weights.loader import load_dummy
from snugllm.planner.plan import Plan
from snugllm.planner.trace import trace_memory
from snugllm.spec.limits import Limits
from snugllm.spec.model import ModelSpec
from snugllm.spec.placement import Shard
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step

_BATCHES = (1, 4, 16, 64, 256)
_PROMPTS = (4, 48, 128, 512, 1024, 4096)
_CONTEXT = 2048  # tokens in the cache before each span
_MOST_PAGES = 8192  # are filled and used, which is more than an L2 cache holds


class Sample(NamedTuple):
    operation: Operation[Any]
    step: int
    inputs: Tensor  # the program's, which later steps overwrite
    staged: Tensor  # what they held

    def restore(self) -> None:
        self.inputs.copy_(self.staged)


class _NoOtherRanks:
    def sum(self, part: Tensor) -> None:
        pass


def rehearse(plan: Plan, shard: Shard, device: torch.device) -> list[Sample]:
    """The operations that one rank gave to Triton."""
    model, limits = _first_layers(plan, shard), plan.limits
    program = Program(model, limits, Arena(device, trace_memory(model, limits, plan.gpu, shard).lasting), shard)
    load_dummy(program.weights.parameters)
    for layer in program.decoder.layers:
        if layer.attention:
            pages = layer.attention.cache[:_MOST_PAGES]
            pages.copy_(torch.randn_like(pages, dtype=torch.bfloat16))
    runner, inputs = Runner(program, plan), program.inputs.buffer
    runner.dispatcher = Dispatcher(plan, shard.rank, _NoOtherRanks())
    samples: list[Sample] = []
    ran: list[Operation[Any]] = []
    with watching(lambda operation, *_: ran.append(operation)):
        for index, step in enumerate(typical_steps(limits, model.vocab_size)):
            runner.start(step)
            staged = inputs.clone()
            samples += (Sample(op, index, inputs, staged) for op in ran if plan.backends[op.case].name == TRITON.name)
            ran.clear()
    torch.get_device_module(device).synchronize()  # The CPU's worker ends with the runner.
    return samples


def _first_layers(plan: Plan, shard: Shard) -> ModelSpec:
    """Enough to have one of each kind."""
    program = Program(plan.model, plan.limits, Arena(torch.device("meta")), shard)
    kinds = [layer.kind for layer in program.decoder.layers]
    return replace(plan.model, layers=plan.model.layers[: max(map(kinds.index, kinds)) + 1])


def typical_steps(limits: Limits, vocab_size: int) -> Iterator[Step]:
    """Each is all decodes, or one prompt that latent attention takes as one chunk. So it writes all of each output."""
    pool = random.sample(range(pages := min(limits.pages, _MOST_PAGES)), pages)

    def span(slot: int, start: int, tokens: int) -> Span:
        count = ceil_div(start + tokens, PAGE_SIZE)
        own = [pool[(slot * count + page) % len(pool)] for page in range(count)]
        return Span(slot, slot, start, random.choices(range(vocab_size), k=tokens), own, Sampling(), samples=False)

    for batch in sorted({min(batch, limits.max_num_seqs) for batch in _BATCHES}):
        yield Step([span(slot, min(_CONTEXT, limits.max_model_len - 1), 1) for slot in range(batch)])
    longest = min(limits.max_num_batched_tokens, limits.max_model_len)
    for tokens in sorted({min(tokens, longest) for tokens in _PROMPTS}):
        yield Step([span(0, min(_CONTEXT, longest - tokens), tokens)])
