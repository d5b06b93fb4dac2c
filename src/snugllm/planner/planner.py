"""A model, a machine and options give a plan: first of memory, and then of kernels."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from snugllm import fit
from snugllm.kernels.launch import Launch
from snugllm.model.spec import ModelSpec
from snugllm.planner.bounds import check_bounds
from snugllm.planner.caveats import caveats
from snugllm.planner.deployment import Deployment
from snugllm.planner.drafting import has_optional_drafter, noting_left_out, objection
from snugllm.planner.fixes import shortfalls
from snugllm.planner.ledger import Arrangement, with_default_host_cache
from snugllm.planner.plan import Plan, PlannedBackend, Problem, Reads
from snugllm.planner.search import fit_memory, nearest_miss
from snugllm.planner.survey import stand_ins
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.trace import trace_launches
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import format_size

logger = logging.getLogger(__name__)


def plan_memory(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    """Return the verdict on memory, which needs no compiler."""
    plan = _plan_as_given(name, model, machine, options)
    if not has_optional_drafter(plan, options):
        return plan
    plain = _plan_as_given(name, replace(model, drafter=None), machine, options)
    reason = objection(plan, plain)
    return noting_left_out(plain, reason) if reason else plan


def _plan_as_given(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    deployment = Deployment(model, machine, options)
    check_bounds(deployment)
    chosen = with_default_host_cache(deployment, fit_memory(deployment) or nearest_miss(deployment))
    problems = tuple(_problems(deployment, chosen))
    ranks = chosen.trace.ranks
    return Plan(
        name=name,
        model=deployment.model,
        target=deployment.target,
        role=options.role,
        limits=chosen.limits,
        placement=chosen.placement,
        devices=chosen.devices,
        host=chosen.host,
        budgets=tuple({**device.items, **memory.lasting} for device, memory in zip(chosen.devices, ranks, strict=True)),
        triton_version=fit.TRITON_VERSION,
        weight_formats=tuple(dict.fromkeys(name for memory in ranks for name in memory.weight_formats)),
        reads=Reads(
            device=max(memory.reads.device for memory in ranks),
            host=chosen.host_reads,
            states=max(memory.reads.states for memory in ranks),
        ),
        speeds=deployment.speeds if chosen.placement.offload else None,
        buckets=chosen.trace.buckets,
        backends=chosen.trace.backends,
        problems=problems,
        warnings=() if problems else tuple(caveats(deployment, chosen)),
    )


def check_kernels(plan: Plan, machine: Machine) -> Plan:
    """Choose the backends and tiles of every rank, if memory fits and Triton has the GPU."""
    if not plan.fits or not plan.servable:
        return plan
    if plan.gpu:
        logger.info(f"Memory fits: {format_size(plan.device.total)} of {format_size(plan.device.capacity)} on the GPU.")
    backends: dict[str, PlannedBackend] = {}
    launches: dict[str, Launch] = {}
    keys = {}
    shards = stand_ins(plan.model, plan.placement)
    for shard in dict.fromkeys(shards):
        budget = plan.budgets[shard.rank]
        own_backends, own_launches = trace_launches(plan.model, plan.limits, shard, plan.target, plan.buckets, budget)
        backends |= own_backends
        launches |= own_launches
        keys[shard] = frozenset(own_launches)
    planned, refused = choose_tiles(launches, plan.gpu, machine.tuned_tiles) if plan.gpu else ({}, [])
    return replace(
        plan,
        backends=backends,
        launches=planned,
        rank_launches=tuple(keys[shard] for shard in shards),
        kernels_checked=True,
        problems=tuple(refused),
    )


def _problems(deployment: Deployment, chosen: Arrangement) -> Iterator[Problem]:
    if not chosen.fits:
        yield from shortfalls(deployment, chosen)
    present = deployment.machine.gpus
    needed = deployment.gpus_per_node
    if present is not None and needed > present:
        yield Problem(
            message=f"Each node needs {needed} GPUs, and this one has {present}.",
            fix="Lower --tensor-parallel-size, raise --nnodes, or describe a machine with --gpu.",
        )
