"""Choosing how many slots and snapshots there are, for a model whose requests each have states of a fixed size."""

from dataclasses import replace

from snugllm.planner.deployment import Deployment
from snugllm.planner.ledger import Arrangement
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import GIB

# States take at most these shares of the memory that the rest of the plan leaves.
_BESIDE_EXPERTS = 0.25  # which would be the faster for any of it
_BESIDE_PAGES = 0.5
_ALONE = 0.95
_MOST_ON_CPU = 2 * GIB  # RAM is not ours alone.

_FEWEST_SLOTS = 4  # unless the model cannot fit with them
_FEWEST_SNAPSHOTS = 2
_MOST_SNAPSHOTS_PER_SLOT = 4


def with_states(deployment: Deployment, bare: Arrangement) -> Limits:
    """Return the limits of an arrangement that has no snapshots, with as many slots and snapshots as it can afford."""
    limits = bare.limits
    affordable = _affordable_states(deployment, bare)
    slots = limits.max_num_seqs
    if not deployment.options.max_num_seqs:
        for_slots = affordable * 2 // 3 if _wants_snapshots(deployment) else affordable
        slots = min(slots, max(for_slots, _FEWEST_SLOTS))
    snapshots = max(min(affordable - slots, _MOST_SNAPSHOTS_PER_SLOT * slots), _FEWEST_SNAPSHOTS)
    return replace(limits, max_num_seqs=slots, snapshots=_given_snapshots(deployment, default=snapshots))


def with_fewest_states(deployment: Deployment, limits: Limits) -> Limits:
    """Return the limits of a last resort, with one request at a time and no prefix cache."""
    slots = deployment.options.max_num_seqs or 1
    return replace(limits, max_num_seqs=slots, snapshots=_given_snapshots(deployment, default=0))


def _wants_snapshots(deployment: Deployment) -> bool:
    """They serve the prefix cache, and a prefill node's leases."""
    options = deployment.options
    return options.enable_prefix_caching or options.role == "prefill"


def _given_snapshots(deployment: Deployment, default: int) -> int:
    if deployment.options.max_snapshots is not None:
        return deployment.options.max_snapshots
    return default if _wants_snapshots(deployment) else 0


def _affordable_states(deployment: Deployment, bare: Arrangement) -> int:
    is_on_cpu = deployment.machine.gpu is None
    offload = bare.placement.offload
    share = _BESIDE_PAGES if bare.device.items["kv_cache"] or is_on_cpu else _ALONE
    if offload and offload.follows_routing:
        share = _BESIDE_EXPERTS
    counts = []
    for device in bare.devices:
        states = device.items.get("states", 0)
        if states:
            budget = int(share * (device.spare + states))
            if is_on_cpu:
                budget = min(budget, _MOST_ON_CPU // bare.placement.ranks)
            counts.append(budget * bare.limits.max_num_seqs // states)
    return min(counts)
