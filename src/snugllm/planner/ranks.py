"""Laying a model out over ranks and nodes."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.placement import ALIGNMENT, Placement, Shard
from snugllm.spec.sizes import ceil_div

RANKS_PER_NODE = 8
_MOST_RANKS = 1024


def place_ranks(model: ModelSpec, machine: Machine, options: Options) -> Placement:
    """Ranks take whole experts if asked to, or if that leaves the fullest with less than slices would."""
    ranks, unified = options.tensor_parallel_size, bool(machine.gpu and machine.gpu.unified)
    if ranks > (most := most_ranks(model)):
        raise BadInputError(f"--tensor-parallel-size {ranks} is more than the {most} ranks that this model can use.")
    nodes = options.nnodes or (ranks if unified else ceil_div(ranks, RANKS_PER_NODE))
    if nodes > ranks:
        raise BadInputError(f"--nnodes {nodes} needs a rank on each. Raise --tensor-parallel-size from {ranks}.")
    if unified and nodes < ranks:
        raise BadInputError(f"A machine with unified memory has one GPU, so {ranks} ranks need --nnodes {ranks}.")
    if options.ranks_per_gpu > (neighbours := ceil_div(ranks, nodes)):
        raise BadInputError(f"--ranks-per-gpu {options.ranks_per_gpu} is more than a node's ranks, {neighbours}.")
    sliced = Placement(ranks, nodes, model.quantisation.block, ranks_per_gpu=options.ranks_per_gpu)
    if ranks == 1 or (moe := model.moe) is None:
        return sliced
    lighter = ceil_div(moe.experts, ranks) * moe.width < moe.experts * len(Shard(sliced).width(moe.width))
    return replace(sliced, whole_experts=options.enable_expert_parallel or lighter)


def most_ranks(model: ModelSpec) -> int:
    """Each has some of the vocabulary."""
    return min(_MOST_RANKS, ceil_div(model.vocab_size, ALIGNMENT))


@lru_cache(maxsize=64)
def stand_ins(model: ModelSpec, placement: Placement) -> tuple[Shard, ...]:
    """For each rank, the first of its kind. Only those are traced."""
    first: dict[Hashable, Shard] = {}
    shards = (Shard(placement, rank) for rank in range(placement.ranks))
    return tuple(first.setdefault(shard.kind(model), shard) for shard in shards)
