"""A trace runs the real program on meta tensors, to learn its backends, launches and allocations."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from snugllm.kernels.backend import Target
from snugllm.kernels.launch import Launch
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.batch import Batch, at_once
from snugllm.model.builder import Builder
from snugllm.model.decoder import BuiltBlock, ComputeBlock
from snugllm.model.experts.bank import Bank
from snugllm.model.hints import Hints
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.spec import ModelSpec
from snugllm.model.stores import Store
from snugllm.model.weights.sources import READERS
from snugllm.planner.buckets import Buckets, extreme_shapes, plan_buckets
from snugllm.planner.peak import PeakMemory
from snugllm.planner.plan import PlannedBackend, Reads
from snugllm.planner.survey import stand_ins
from snugllm.planner.tracer import Tracer
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Placement, Shard
from snugllm.spec.step import Bucket

_META = torch.device("meta")


@dataclass(frozen=True)
class RankNeeds:
    """These are one rank's needs, in bytes."""

    lasting: Mapping[str, int]  # by ledger line
    step_peak: int
    largest_tensor: int  # of a forward pass
    graph_peak: int  # of the forward passes that the largest graphs hold
    loading: int  # what the loader holds at once
    expert_tensors: int  # about as many as a checkpoint may have, if it stores each expert's apart
    stores: tuple[Store, ...]
    expert_bytes: int  # of one expert in every layer
    reads: Reads
    weight_formats: tuple[str, ...]
    libraries: int  # how many its attention loads


@dataclass(frozen=True)
class MemoryTrace:
    ranks: tuple[RankNeeds, ...]
    hints: Hints  # of all ranks, which must take the same steps
    buckets: Buckets
    backends: Mapping[str, PlannedBackend]  # those that blocks chose as they were built


@lru_cache(maxsize=256)
def trace_memory(model: ModelSpec, limits: Limits, placement: Placement, target: Target) -> MemoryTrace:
    """Allocations do not depend on tiles, so this compiles nothing."""
    tracer = Tracer(target, keep_launches=False)
    shards = stand_ins(model, placement)
    programs = {
        shard: Program(Builder(model, limits, Arena(_META), shard, target.gpu, tracer.choose))
        for shard in dict.fromkeys(shards)
    }
    backends = dict(tracer.backends)
    hints = Hints.merged(program.hints for program in programs.values())
    buckets = plan_buckets(limits, placement, target.gpu, hints)
    by_shard = {shard: _measure(model, program, tracer, buckets) for shard, program in programs.items()}
    return MemoryTrace(tuple(by_shard[shard] for shard in shards), hints, buckets, backends)


def trace_launches(
    model: ModelSpec,
    limits: Limits,
    shard: Shard,
    target: Target,
    buckets: Iterable[Bucket],
    budget: Mapping[str, int],
) -> tuple[dict[str, PlannedBackend], dict[str, Launch]]:
    """Return each case's backend and each distinct launch. With the `budget`, tensors lie just as the engine's will."""
    tracer = Tracer(target, keep_launches=True)
    program = Program(Builder(model, limits, Arena(_META, budget), shard, target.gpu, tracer.choose))
    seen: set[Hashable] = set()

    def once_a_kind(block: BuiltBlock, batch: Batch, x: Tensor) -> Tensor:
        if (block.kind, batch.bucket) in seen:
            return x
        seen.add((block.kind, batch.bucket))
        return block.compute(batch, x)

    for bucket in buckets:
        _walk(program, tracer, bucket, once_a_kind)
    _sample(program, tracer, Bucket.decoding(limits.max_num_seqs))
    program.ram_stores.copy_pages(tracer, [], [], to_ram=True)
    return tracer.backends, tracer.launcher.launches


def _walk(program: Program, tracer: Tracer, bucket: Bucket, compute: ComputeBlock) -> None:
    """Take a bucket through every layer, and each of its cuts in every way that it can go."""
    shapes = extreme_shapes(bucket)
    batch = program.batch(tracer, bucket, at_once(*shapes))
    if bucket.drafts:
        program.propose(batch)
    program.finish(batch, shapes[0], program.forward(batch, compute))
    program.accept(batch)


def _sample(program: Program, tracer: Tracer, bucket: Bucket) -> None:
    program.sampler.sample(tracer, bucket, bucket.rows, SampleWork())
    program.sampler.score(tracer, bucket, bucket.rows)


def _measure(model: ModelSpec, program: Program, tracer: Tracer, buckets: Buckets) -> RankNeeds:
    with PeakMemory() as steps:
        for bucket in buckets.largest_of_each_way:
            _walk(program, tracer, bucket, steps.compute_block)
    with PeakMemory() as graphs:  # What a cut allocates is in the workspace.
        for bucket in buckets.largest_graphed:
            program.rehearse(program.batch(tracer, bucket, at_once()), graphs.compute_block)
    with PeakMemory() as sampling:  # It declares its many tensors as one, which is no largest tensor.
        for bucket in buckets.largest_of_each_way:
            _sample(program, tracer, bucket)
    banks = [each.resident or each.hosted for each in (*program.banks, *program.drafter.banks)]
    return RankNeeds(
        lasting=dict(program.weights.arena.taken),
        step_peak=max(steps.peak, sampling.peak) + sum(each.step_bytes for each in program.libraries),
        largest_tensor=steps.largest,
        graph_peak=graphs.peak,
        loading=READERS * max(parameter.scratch for parameter in program.parameters),
        expert_tensors=sum(_expert_tensors(bank) for bank in banks if bank) * (model.moe.experts if model.moe else 0),
        stores=tuple(held.store for held in program.stores.values()),
        expert_bytes=sum(bank.expert_bytes for bank in banks if bank),
        reads=_reads(model, program),
        weight_formats=tuple(program.weights.format_names),
        libraries=len({library.name for library in program.libraries}),
    )


def _expert_tensors(bank: Bank) -> int:
    """An expert's gate and up projections are joined only as they load."""
    return 2 * len(bank.gate_up.parts) + len(bank.down.parts)


def _reads(model: ModelSpec, program: Program) -> Reads:
    """A token reads all the weights, less the experts that it does not choose and the embeddings of other tokens."""
    chosen = model.moe.chosen if model.moe else 0
    resident = sum(each.resident.routed_bytes for each in program.banks if each.resident)
    hosted = sum(each.hosted.routed_bytes for each in program.banks if each.hosted)
    dense = sum(parameter.tensor.nbytes for parameter in program.weights.parameters) - resident - hosted
    unread = sum(each.tensor.nbytes for each in program.weights.parameters if each.matrix_role == "embedding")
    if model.tied_embeddings:
        unread -= program.decoder.vocabulary.embedding.table.nbytes
    states = sum(each.block.state_cost.bytes for each in program.decoder.blocks if each.block and each.block.state_cost)
    only_hosted = hosted - sum(each.repeated_bytes for each in program.banks)
    return Reads(device=round(dense - unread + chosen * resident), host=round(chosen * only_hosted), states=states)
