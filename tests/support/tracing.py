"""Tracing a model within limits that a test has chosen."""

import torch

from snugllm.kernels.backend import Target
from snugllm.model.batch import at_once
from snugllm.model.builder import Builder
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.planner.planner import check_kernels, plan_memory
from snugllm.planner.trace import trace_launches, trace_memory
from snugllm.planner.tracer import Tracer
from snugllm.spec.placement import UNSHARDED


def without_flashinfer(gpu):
    return Target(gpu, unusable_libraries=(("flashinfer", "it is not installed"),))


def launches_within(model, limits, gpu):
    """Return one rank's launches, by their keys."""
    target = without_flashinfer(gpu)
    trace = trace_memory(model, limits, UNSHARDED.placement, target)
    _, launches = trace_launches(model, limits, UNSHARDED, target, trace.buckets, trace.ranks[0].lasting)
    return launches


def meta_program(model, limits, target, shard=UNSHARDED, budget=None):
    choose = Tracer(target, keep_launches=False).choose
    return Program(Builder(model, limits, Arena(torch.device("meta"), budget), shard, target.gpu, choose))


def take_step(program, run, bucket, shape):
    """Compute every block of every layer, and the logits."""
    batch = program.batch(run, bucket, at_once(shape))
    if bucket.drafts:
        program.propose(batch)
    program.finish(batch, shape, program.forward(batch))
    program.accept(batch)


def make_plan(name, model, machine, options):
    return check_kernels(plan_memory(name, model, machine, options), machine)
