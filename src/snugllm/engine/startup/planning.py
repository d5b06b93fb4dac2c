"""This plans for the machine at hand. The planner measures nothing, so what a plan needs is probed here."""

from dataclasses import replace

import torch

from snugllm.engine.ranks.membership import LeadingRank, Ranks
from snugllm.engine.startup.libraries import try_libraries
from snugllm.engine.startup.probe import least, probe
from snugllm.engine.startup.speeds import measure_speeds
from snugllm.model.spec import ModelSpec
from snugllm.planner.deployment import Deployment
from snugllm.planner.drafting import has_optional_drafter, noting_left_out
from snugllm.planner.plan import Plan
from snugllm.planner.planner import check_kernels, plan_memory
from snugllm.spec.commands import Hashed, Probed
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.messages import Start
from snugllm.spec.options import Options


def plan_here(
    name: str, model: ModelSpec, options: Options, absent: Machine | None, ranks: Ranks
) -> tuple[Plan, Machine]:
    """Return the plan and its machine, with any speeds that were measured. That is the `absent` one, if given."""
    if ranks.site.ranks > 1:
        return _agree_on_plan(name, model, options, ranks)
    plan, machine = plan_memory_with_speeds(name, model, absent or probe(options), options)
    return with_working_kernels(plan, model, machine, options), machine


def plan_memory_with_speeds(name: str, model: ModelSpec, machine: Machine, options: Options) -> tuple[Plan, Machine]:
    """Plan memory, and measure this host if experts will be in its RAM. That takes a second, and pins some of it."""
    plan = plan_memory(name, model, machine, options)
    if plan.placement.offload and machine.probed and not machine.speeds:
        machine = _with_measured_speeds(model, machine, options)
        plan = plan_memory(name, model, machine, options)
    return plan, machine


def with_working_kernels(plan: Plan, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    """Check a plan's kernels. Plan again without each library or optional drafter that fails to build here."""
    while plan.fits and machine.probed and (faults := try_libraries(plan, torch.device("cuda"))):
        machine = replace(machine, faults=machine.faults + tuple(faults.items()))
        plan = plan_memory(plan.name, model, machine, options)
    plan = check_kernels(plan, machine)
    if plan.fits or not has_optional_drafter(plan, options):
        return plan
    model = replace(model, drafter=None)
    plain = with_working_kernels(plan_memory(plan.name, model, machine, options), model, machine, options)
    return noting_left_out(plain, plan.problems[0].message)


def _with_measured_speeds(model: ModelSpec, machine: Machine, options: Options) -> Machine:
    return replace(machine, speeds=measure_speeds(Deployment(model, machine, options).model, options.cpu_threads))


def _agree_on_plan(name: str, model: ModelSpec, options: Options, ranks: Ranks) -> tuple[Plan, Machine]:
    """Each rank plans from its own config and options, for what all their machines have."""
    site = ranks.site
    machine = probe(options, site if site.port else site._replace(local_ranks=1))
    may_offload = machine.gpu and model.moe and (not machine.gpu.unified or options.gpu_experts is not None)
    if site.rank == 0 and may_offload:  # No two measurements agree, so all ranks take this one.
        machine = _with_measured_speeds(model, machine, options)
    if isinstance(ranks, LeadingRank) and site.port is None:
        _start_other_ranks(plan_memory(name, model, machine, options), options, ranks)
    machine = least([each.machine for each in ranks.exchange(Probed(machine))])

    # Rank 0 compiles first, and its node's other ranks then find the binaries on disk.
    if site.rank and machine.gpu:
        ranks.meet()
    plan = with_working_kernels(plan_memory(name, model, machine, options), model, machine, options)
    if site.rank == 0 and machine.gpu:
        ranks.meet()
    _require_equal_plans(plan, options, ranks)
    return plan, machine


def _start_other_ranks(estimate: Plan, options: Options, ranks: LeadingRank) -> None:
    nodes = estimate.placement.nodes
    if nodes > 1:
        raise BadInputError(f"Ranks on {nodes} nodes need torchrun to start them. For this one, give --nnodes 1.")
    estimate.require_fit()  # before a process starts
    ranks.join(Start(estimate.name, options))


def _require_equal_plans(plan: Plan, options: Options, ranks: Ranks) -> None:
    hashes = plan.hashes() | {"prefill_peers": ",".join(options.peers).encode()}  # Each rank pulls from each peer.
    first, *others = (each.parts for each in ranks.exchange(Hashed(hashes)))
    if ranks.site.rank:
        return
    for rank, parts in enumerate(others, 1):
        differing = [part for part in first if first[part] != parts.get(part)]
        if differing:
            raise BadInputError(
                f"The plans of ranks 0 and {rank} differ in: {', '.join(differing)}. Give each node the same model, "
                "options and packages."
            )
