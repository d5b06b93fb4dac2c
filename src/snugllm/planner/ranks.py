"""This lays a model out over ranks and nodes."""

import math
from dataclasses import replace

from snugllm.model.spec import ModelSpec
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.placement import ALIGNMENT, Placement, Shard
from snugllm.spec.sizes import ceil_div

RANKS_PER_NODE = 8
_MOST_RANKS = 1024


def place_ranks(model: ModelSpec, machine: Machine, options: Options) -> Placement:
    """Ranks take whole experts if asked to, or if that leaves the fullest with less than slices would."""
    ranks = options.tensor_parallel_size
    most = most_ranks(model)
    if ranks > most:
        raise BadInputError(f"--tensor-parallel-size {ranks} is more than the {most} ranks that this model can use.")
    sliced = Placement(
        ranks=ranks,
        nodes=_count_nodes(machine, options),
        block=math.lcm(model.quantisation.block, model.drafter.quantisation.block if model.drafter else 1),
        ranks_per_gpu=options.ranks_per_gpu,
    )
    moe = model.moe
    if ranks == 1 or moe is None:
        return sliced
    with_whole_experts = ceil_div(moe.experts, ranks) * moe.width
    with_slices = moe.experts * len(Shard(sliced).width(moe.width))
    return replace(sliced, whole_experts=options.enable_expert_parallel or with_whole_experts < with_slices)


def most_ranks(model: ModelSpec) -> int:
    """Return the most ranks that can each have some of the vocabulary."""
    return min(_MOST_RANKS, ceil_div(model.vocab_size, ALIGNMENT))


def _count_nodes(machine: Machine, options: Options) -> int:
    ranks = options.tensor_parallel_size
    is_unified = bool(machine.gpu and machine.gpu.unified)
    nodes = options.nnodes or (ranks if is_unified else ceil_div(ranks, RANKS_PER_NODE))
    if nodes > ranks:
        raise BadInputError(f"--nnodes {nodes} needs a rank on each. Raise --tensor-parallel-size from {ranks}.")
    if is_unified and nodes < ranks:
        raise BadInputError(f"A machine with unified memory has one GPU, so {ranks} ranks need --nnodes {ranks}.")
    neighbours = ceil_div(ranks, nodes)
    if options.ranks_per_gpu > neighbours:
        raise BadInputError(f"--ranks-per-gpu {options.ranks_per_gpu} is more than a node's ranks, {neighbours}.")
    return nodes
