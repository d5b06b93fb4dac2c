"""A rehearsal takes typical steps through a model's first layers, to give each launch inputs to be timed on."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugllm.engine.runner.base import Runner
from snugllm.engine.runner.dispatch import planned_program
from snugllm.engine.startup.building import pin_table
from snugllm.kernels.backend import TRITON
from snugllm.kernels.operation import Operation
from snugllm.model.batch import at_once
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.weights.loader import load_dummy
from snugllm.planner.buckets import Buckets
from snugllm.planner.plan import Plan
from snugllm.spec.limits import Limits
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Bucket, Span, Step, StepShape

_META = torch.device("meta")
_BATCHES = (1, 4, 8, 16, 32, 64, 128, 256)
_PROMPTS = (16, 64, 128, 256, 512, 1024, 4096)
_CONTEXT = 2048  # tokens in the cache before each span
_MOST_PAGES = 8192  # are filled and used, which is more than an L2 cache holds


class Rehearsed(NamedTuple):
    """This is an operation that ran in one of the steps."""

    operation: Operation[Any]
    step: int
    restore: Callable[[], None]  # puts back that step's inputs, and the states, which each run of a recurrence moves on


class _NoOtherRanks:
    def sum(self, part: Tensor) -> None:
        """One rank rehearses alone, so its part stands for the sum."""


class _PaddingRunner(Runner):
    """It makes the launches of a GPU's runner, with no graphs to hide them."""

    def _bucket_for(self, shape: StepShape) -> Bucket:
        return self.buckets.holding(shape)


def rehearse(plan: Plan, rank: int, device: torch.device) -> list[Rehearsed]:
    """Return the operations that one rank gave to Triton."""
    program = _random_program(_with_first_layers(plan, rank), rank, device)
    runner = _PaddingRunner(program, plan)
    ran: list[Operation[Any]] = []
    states = [(held.rows, held.rows[0].clone()) for held in program.stores.values() if held.store.per == "request"]

    def restore(inputs: Tensor, bucket: Bucket) -> None:
        for rows, first in states:
            rows.copy_(first)
        program.inputs.buffer.copy_(inputs)
        program.begin(program.batch(runner.dispatcher, bucket, at_once()))

    rehearsed = []
    for index, step in enumerate(typical_steps(plan.limits, plan.buckets, plan.model.vocab_size)):
        with runner.watching(lambda operation, *_: ran.append(operation)):
            runner.start(step)
        restore_step = partial(restore, program.inputs.buffer.clone(), plan.buckets.holding(step.shape))
        for operation in ran:
            if plan.backends[operation.case].name == TRITON.name:
                rehearsed.append(Rehearsed(operation, step=index, restore=restore_step))
        ran.clear()
    torch.get_device_module(device).synchronize()
    return rehearsed


def _with_first_layers(plan: Plan, rank: int) -> Plan:
    """Return the plan with only as many layers as it takes to have each kind of block, and no drafter or RAM cache."""
    first_of_kind = {}
    for block in reversed(planned_program(plan, Arena(_META), rank).decoder.blocks):
        first_of_kind[block.kind] = block.layer
    names = [layer.name for layer in plan.model.layers]
    count = 1 + max(names.index(layer) for layer in first_of_kind.values())
    model = replace(plan.model, layers=plan.model.layers[:count], drafter=None)
    return replace(plan, model=model, limits=plan.limits.without_ram_cache)


def _random_program(plan: Plan, rank: int, device: torch.device) -> Program:
    sizes = Arena(_META)
    planned_program(plan, sizes, rank)
    program = planned_program(plan, Arena(device, budget=sizes.taken), rank, _NoOtherRanks())
    for library in program.libraries:
        library.build()
    pin_table(program.weights.arena)
    if program.host:
        program.host.do_without_pinning()
    load_dummy(program.weights.parameters)
    for held in program.stores.values():
        for rows in held.rows[:_MOST_PAGES].split(1 if held.store.per == "request" else _MOST_PAGES):
            rows.copy_(torch.randn_like(rows, dtype=torch.bfloat16))
    return program


def typical_steps(limits: Limits, buckets: Buckets, vocab_size: int) -> Iterator[Step]:
    """Each is all decodes, or one prompt that latent attention takes as one chunk. So it writes all of each output.

    Each fills its bucket too, since rows of padding may hold NaN, and no two results would then agree.
    """
    page_count = min(limits.pages, _MOST_PAGES)
    pool = random.sample(range(page_count), page_count)

    def span(slot: int, start: int, tokens: int) -> Span:
        count = ceil_div(start + tokens, PAGE_SIZE)
        return Span(
            request_id=slot,
            slot=slot,
            start=start,
            tokens=random.choices(range(vocab_size), k=tokens),
            pages=[pool[(slot * count + page) % page_count] for page in range(count)],
            sampling=Sampling(),
            samples=False,
        )

    context = min(_CONTEXT, limits.max_model_len - 1)
    for batch in sorted({min(batch, limits.max_num_seqs) for batch in _BATCHES}):
        yield Step([span(slot, start=context, tokens=1) for slot in range(batch)])
    longest = min(limits.max_num_batched_tokens, limits.max_model_len)
    sizes = [bucket.tokens for bucket in buckets.mixed if bucket.tokens <= longest]
    for tokens in (size for size in sizes if size in _PROMPTS or size == sizes[-1] < _PROMPTS[-1]):
        yield Step([span(slot=0, start=min(_CONTEXT, longest - tokens), tokens=tokens)])
