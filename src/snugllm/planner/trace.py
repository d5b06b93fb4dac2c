"""A trace runs the real program on meta tensors, to learn its backends, launches and allocations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch

from snugllm.kernels.backend import Target
from snugllm.kernels.launch import Launch
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.spec import ModelSpec
from snugllm.model.weights.sources import READERS
from snugllm.planner.graphs import Graphs, plan_graphs
from snugllm.planner.peak import PeakMemory
from snugllm.planner.plan import PlannedBackend, Reads
from snugllm.planner.shapes import peak_shapes
from snugllm.planner.survey import stand_ins
from snugllm.planner.tracer import Tracer
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Placement, Shard
from snugllm.spec.step import StepShape

_META = torch.device("meta")


@dataclass(frozen=True)
class RankNeeds:
    """These are one rank's needs, in bytes."""

    lasting: Mapping[str, int]  # by ledger line
    step_peak: int
    largest_tensor: int  # of a forward pass
    graph_peak: int  # of the forward passes that the largest graphs hold
    loading: int  # what the loader holds at once
    largest_row: int  # of any store, on a rank that has all its heads
    expert_bytes: int  # of one expert in every layer
    reads: Reads
    weight_formats: tuple[str, ...]
    libraries: int  # how many its attention loads


@dataclass(frozen=True)
class MemoryTrace:
    ranks: tuple[RankNeeds, ...]
    hints: Hints  # of all ranks, which must take the same steps
    graphs: Graphs
    backends: Mapping[str, PlannedBackend]  # those that blocks chose as they were built


@lru_cache(maxsize=256)
def trace_memory(model: ModelSpec, limits: Limits, placement: Placement, target: Target, role: str) -> MemoryTrace:
    """Allocations do not depend on tiles, so this compiles nothing."""
    tracer = Tracer(target, keep_launches=False)
    shards = stand_ins(model, placement)
    programs = {
        shard: Program(Builder(model, limits, Arena(_META), shard, target.gpu, tracer.choose))
        for shard in dict.fromkeys(shards)
    }
    backends = dict(tracer.backends)
    hints = Hints.merged(program.hints for program in programs.values())
    graphs = plan_graphs(limits, placement, target.gpu, role, hints)
    graphed = [StepShape.decoding(limits.max_num_seqs), *graphs.mixed[-1:]]
    with_prompts = [shape for shape in peak_shapes(limits, hints) if shape.prefills]
    by_shard = {shard: _measure(model, program, tracer, graphed, with_prompts) for shard, program in programs.items()}
    return MemoryTrace(tuple(by_shard[shard] for shard in shards), hints, graphs, backends)


def trace_launches(
    model: ModelSpec,
    limits: Limits,
    shard: Shard,
    target: Target,
    shapes: Iterable[StepShape],
    budget: Mapping[str, int],
) -> tuple[dict[str, PlannedBackend], dict[str, Launch]]:
    """Return each case's backend and each distinct launch. With the `budget`, tensors lie just as the engine's will."""
    tracer = Tracer(target, keep_launches=True)
    program = Program(Builder(model, limits, Arena(_META, budget), shard, target.gpu, tracer.choose))
    for shape in shapes:
        _walk(program, tracer, [shape])
        program.score(tracer, program.sample(tracer, shape.spans, SampleWork()))
    return tracer.backends, tracer.launcher.launches


def _walk(program: Program, tracer: Tracer, shapes: Iterable[StepShape]) -> PeakMemory:
    """Take steps of these shapes through every layer."""
    memory = PeakMemory()
    with memory:
        for shape in shapes:
            program.forward(tracer, shape, memory.compute_block)
    return memory


def _measure(
    model: ModelSpec, program: Program, tracer: Tracer, graphed: list[StepShape], with_prompts: list[StepShape]
) -> RankNeeds:
    graphs = _walk(program, tracer, graphed)
    prompts = _walk(program, tracer, with_prompts)
    with PeakMemory() as sampling:  # It declares its many tensors as one, which is no largest tensor.
        program.score(tracer, program.sample(tracer, len(program.logits), SampleWork()))
    banks = [each.resident or each.hosted for each in program.banks]
    return RankNeeds(
        lasting=dict(program.weights.arena.taken),
        step_peak=max(graphs.peak, prompts.peak, sampling.peak) + sum(each.step_bytes for each in program.libraries),
        largest_tensor=max(graphs.largest, prompts.largest),
        graph_peak=graphs.peak,
        loading=READERS * max(parameter.scratch for parameter in program.weights.parameters),
        largest_row=max((held.store.whole_row_bytes for held in program.stores.values()), default=0),
        expert_bytes=sum(bank.expert_bytes for bank in banks if bank),
        reads=_reads(model, program),
        weight_formats=tuple(program.weights.format_names),
        libraries=len({library.name for library in program.libraries}),
    )


def _reads(model: ModelSpec, program: Program) -> Reads:
    """A token reads all the weights, less the experts that it does not choose and the embeddings of other tokens."""
    chosen = model.moe.chosen if model.moe else 0
    resident = sum(each.resident.nbytes for each in program.banks if each.resident)
    hosted = sum(each.hosted.nbytes for each in program.banks if each.hosted)
    dense = sum(parameter.tensor.nbytes for parameter in program.weights.parameters) - resident - hosted
    unread = 0 if model.tied_embeddings else program.decoder.vocabulary.table.nbytes
    return Reads(device=round(dense - unread + chosen * resident), host=round(chosen * hosted))
