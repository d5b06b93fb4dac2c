"""Where each request has states of a fixed size, this chooses how many slots and snapshots there are."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from snugllm.model.spec import ModelSpec
from snugllm.planner.deployment import Deployment
from snugllm.planner.ledger import Arrangement
from snugllm.planner.plan import Ledger
from snugllm.planner.survey import store_sizes
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import GIB, ceil_div

# States take at most these shares of the memory that the rest of the plan leaves.
_BESIDE_EXPERTS = 0.125  # Experts in RAM serve many requests hardly faster than a few, and each on the GPU helps all.
_BESIDE_PAGES = 0.5
_ALONE = 0.95
_MOST_ON_CPU = 2 * GIB  # RAM is not ours alone.

_USEFUL_SLOTS = 4  # These two go beyond the shares, as far as memory has room.
_USEFUL_SNAPSHOTS = 4
_MOST_SNAPSHOTS_PER_SLOT = 4
_PAGES_PER_SNAPSHOT = 64  # at least, since a snapshot is of no use without the pages that lead to it


def longest_stateless(model: ModelSpec, longest: int) -> int:
    """Return the longest context, up to `longest`, in which no block has a store per request. It may be 0."""

    def has_states(context: int) -> bool:
        return store_sizes(model, context).state > 0

    if not has_states(longest):
        return longest
    return bisect_left(range(1, longest + 1), True, key=has_states)


def with_states(deployment: Deployment, bare: Arrangement, *, pool_pages: int, may_have_few: bool) -> Limits:
    """Return the limits of an arrangement that has no snapshots, with as many slots and snapshots as it can afford.

    It gets a useful number unless it `may_have_few`, and that number does not fit beside a pool of `pool_pages`.
    """
    limits = bare.limits
    given_slots = deployment.options.max_num_seqs
    wants_snapshots = _wants_snapshots(deployment)
    useful = (given_slots or min(limits.max_num_seqs, _USEFUL_SLOTS)) + (_USEFUL_SNAPSHOTS if wants_snapshots else 0)
    if may_have_few:
        useful = min(useful, _states_beside_pool(bare, pool_pages))
    states = max(_affordable_states(deployment, bare), useful)
    for_snapshots = max(ceil_div(states, 3), min(states // 2, _USEFUL_SNAPSHOTS)) if wants_snapshots else 0
    slots = given_slots or max(1, min(limits.max_num_seqs, states - for_snapshots))
    snapshots = max(0, min(states - slots, _most_snapshots(bare, slots)))
    return replace(limits, max_num_seqs=slots, snapshots=_given_snapshots(deployment, default=snapshots))


def with_fewest_states(deployment: Deployment, limits: Limits) -> Limits:
    """Return the limits of a last resort, with one request at a time and no prefix cache."""
    slots = deployment.options.max_num_seqs or 1
    return replace(limits, max_num_seqs=slots, snapshots=_given_snapshots(deployment, default=0))


def _most_snapshots(bare: Arrangement, slots: int) -> int:
    most = _MOST_SNAPSHOTS_PER_SLOT * slots
    page_bytes = bare.device.items["kv_cache"]
    if not page_bytes:
        return most
    pages = _room_for_states(bare.device) // page_bytes
    return min(most, max(pages // _PAGES_PER_SNAPSHOT, _USEFUL_SNAPSHOTS))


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

    def budget(device: Ledger) -> int:
        size = int(share * _room_for_states(device))
        return min(size, _MOST_ON_CPU // bare.placement.ranks) if is_on_cpu else size

    return _count_states(bare, budget)


def _states_beside_pool(bare: Arrangement, pages: int) -> int:
    return _count_states(bare, budget=lambda device: _room_for_states(device) - pages * device.items["kv_cache"])


def _room_for_states(device: Ledger) -> int:
    return device.spare + device.items["states"]


def _count_states(bare: Arrangement, budget: Callable[[Ledger], int]) -> int:
    """Return how many requests' states fit the budget of every rank that holds any."""
    holders = [device for device in bare.devices if device.items.get("states")]
    return min(budget(device) * bare.limits.max_num_seqs // device.items["states"] for device in holders)
