"""Planning for the machine at hand."""

from dataclasses import replace

from snugllm.engine.ranks.membership import LeadingRank, Ranks
from snugllm.engine.startup.probe import least, probe, suppose
from snugllm.planner.attention import typed
from snugllm.planner.plan import Plan
from snugllm.planner.planner import make_plan, plan_memory
from snugllm.planner.speeds import expert_costs
from snugllm.spec.commands import Hashed, Probed
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Gpu
from snugllm.spec.messages import Start
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options


def plan_here(name: str, model: ModelSpec, options: Options, absent: Gpu | None, ranks: Ranks) -> Plan:
    if ranks.site.ranks > 1:
        return agree_on_plan(name, model, options, ranks)
    machine = suppose(absent, options) if absent else probe(options)
    return make_plan(name, model, machine, options)


def agree_on_plan(name: str, model: ModelSpec, options: Options, ranks: Ranks) -> Plan:
    """Each rank plans from its own config and options, for what all their machines have."""
    site = ranks.site
    machine = probe(options, site if site.port else site._replace(local_ranks=1))
    if site.rank == 0 and machine.gpu and not machine.gpu.unified and model.moe:
        machine = replace(machine, speeds=expert_costs(typed(model, options), machine, options).speeds)
    if isinstance(ranks, LeadingRank) and site.port is None:
        alone = plan_memory(name, model, machine, options)
        if (nodes := alone.placement.nodes) > 1:
            raise BadInputError(f"Ranks on {nodes} nodes need torchrun to start them. For this one, give --nnodes 1.")
        alone.require_fit()  # before a process starts
        ranks.join(Start(name, options.for_engine()))
    machine = least([each.machine for each in ranks.exchange(Probed(machine))])
    if site.rank and machine.gpu:
        ranks.meet()  # Rank 0 compiles, and its node's other ranks find the binaries on disk.
    plan = make_plan(name, model, machine, options)
    if not site.rank and machine.gpu:
        ranks.meet()
    hashes = plan.hashes() | {"prefill_peers": ",".join(options.peers).encode()}  # Each rank has a lane for each.
    first, *others = (each.parts for each in ranks.exchange(Hashed(hashes)))
    for rank, parts in enumerate(others, 1):
        if not site.rank and (differing := [part for part in first if first[part] != parts.get(part)]):
            raise BadInputError(
                f"The plans of ranks 0 and {rank} differ in: {', '.join(differing)}. Give each node the same model, "
                "options, packages and tuned tiles."
            )
    return plan
