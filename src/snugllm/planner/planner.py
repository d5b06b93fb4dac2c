"""From a model, a machine and options to a plan."""

from dataclasses import replace

import torch

from snugllm import fit
from snugllm.planner.attention import build_faults, choose_attention, with_backends
from snugllm.planner.bounds import check_bounds
from snugllm.planner.caveats import caveats
from snugllm.planner.fitting import fit_memory, nearest_miss
from snugllm.planner.fixes import shortfalls
from snugllm.planner.graphs import plan_graphs
from snugllm.planner.plan import Plan, Problem, Reads
from snugllm.planner.ranks import stand_ins
from snugllm.planner.shapes import covering_shapes
from snugllm.planner.speeds import expert_costs
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.trace import trace_launches
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.sizes import ceil_div, format_size
from snugllm.system.console import notice


def make_plan(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    return check_kernels(plan_with_working_libraries(name, model, machine, options))


def plan_with_working_libraries(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    plan = plan_memory(name, model, machine, options)
    if plan.fits and machine.probed and (faults := build_faults(plan, torch.device("cuda"))):
        machine = replace(machine, faults=(*machine.faults, *faults.items()))
        return plan_with_working_libraries(name, model, machine, options)
    return plan


def plan_memory(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    """This verdict needs no compiler."""
    model = with_backends(model, machine, options)
    check_bounds(model, machine, options)
    limits, placement, ledgers = fitted = fit_memory(model, machine, options) or nearest_miss(model, machine, options)
    node = [ledgers.traced[rank] for rank in placement.ranks_on(0)]
    plan = Plan(
        name=name,
        model=model,
        gpu=machine.gpu,
        role=options.role,
        limits=limits,
        placement=placement,
        devices=ledgers.devices,
        host=ledgers.host,
        budgets=tuple(
            {**device.items, **traced.lasting} for device, traced in zip(ledgers.devices, ledgers.traced, strict=True)
        ),
        triton_version=fit.TRITON_VERSION,
        attention=choose_attention(model, machine, options),
        weight_formats=tuple(dict.fromkeys(name for traced in ledgers.traced for name in traced.weight_formats)),
        reads=Reads(max(traced.reads.device for traced in ledgers.traced), sum(traced.reads.host for traced in node)),
        speeds=expert_costs(model, machine, options).speeds if placement.offload else None,
    )
    problems = [] if ledgers.fits else list(shortfalls(model, machine, options, fitted))
    if machine.gpus is not None and (gpus := ceil_div(len(node), placement.ranks_per_gpu)) > machine.gpus:
        message = f"Each node needs {gpus} GPUs, and this one has {machine.gpus}."
        problems.append(
            Problem(message, "Lower --tensor-parallel-size, raise --nnodes, or describe a machine with --gpu.")
        )
    return replace(plan, problems=tuple(problems), warnings=() if problems else tuple(caveats(plan, machine, options)))


def check_kernels(plan: Plan) -> Plan:
    """Choose the backends and tiles of every rank, if memory fits and Triton has the GPU."""
    if not plan.fits or not plan.servable:
        return plan
    if plan.gpu:
        notice(f"Memory fits: {format_size(plan.device.total)} of {format_size(plan.device.capacity)} on the GPU.")
    shards = stand_ins(plan.model, plan.placement)
    traced = {shard: trace_launches(plan.model, plan.limits, plan.gpu, [shard]) for shard in dict.fromkeys(shards)}
    backends = {case: backend for cases, _ in traced.values() for case, backend in cases.items()}
    launches = {key: launch for _, made in traced.values() for key, launch in made.items()}
    planned, refused = choose_tiles(launches, plan.gpu) if plan.gpu else ({}, [])
    return replace(
        plan,
        shapes=covering_shapes(plan.limits, plan.placement.offload, plan.model.libraries),
        graphs=plan_graphs(plan.model, plan.limits, plan.placement, plan.gpu, plan.role),
        backends=backends,
        launches=planned,
        rank_launches=tuple(frozenset(traced[shard][1]) for shard in shards),
        kernels_checked=True,
        problems=tuple(refused),
    )
