"""This sizes the prefix cache in RAM, and divides it between pages and snapshots."""

from dataclasses import replace

import torch

from snugllm.model.memory.arena import Arena
from snugllm.model.ram_stores import take_ram_rows
from snugllm.planner.deployment import Deployment
from snugllm.planner.trace import RankNeeds
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import GIB

# By default it takes at most these.
_SHARE_OF_SPARE_RAM = 0.25
_TIMES_THE_DEVICES = 8  # pages and snapshots
_LARGEST_DEFAULT = 64 * GIB  # Pinning it lengthens every start.

LISTED_PAGE = 512
"""The scheduler keeps this many bytes for each page in RAM, also where the page itself holds nothing."""

_MOST_PAGES = 2**20  # Its tables of more would pause it for long as they grow.
_MOST_SNAPSHOTS = 2**12


def default_size(deployment: Deployment, limits: Limits, node: list[RankNeeds], spare_ram: int) -> int:
    """Return the bytes that one node's cache gets, if the options leave that open."""
    machine = deployment.machine
    if machine.gpu is None or machine.gpu.unified or not machine.pins_memory or deployment.options.role == "decode":
        return 0
    on_devices = limits.pages * _row_bytes(node, "token") + limits.snapshots * _row_bytes(node, "request")
    return max(0, min(int(_SHARE_OF_SPARE_RAM * spare_ram), _TIMES_THE_DEVICES * on_devices, _LARGEST_DEFAULT))


def with_ram_rows(deployment: Deployment, limits: Limits, nodes: list[list[RankNeeds]], size: int) -> Limits:
    """Return the limits with as many pages and snapshots in RAM as `size` bytes hold on every node."""
    limits = limits.without_ram_cache
    finds_prefixes = deployment.options.enable_prefix_caching and (limits.snapshots or not limits.has_states)
    if not (size and finds_prefixes):
        return limits
    page_bytes = max(_row_bytes(node, "token") for node in nodes)
    snapshot_bytes = max(_row_bytes(node, "request") for node in nodes)
    room = size
    while room > 0:
        # A prefix needs a snapshot and all the pages before it, so neither gets more than half beside the other.
        for_snapshots = room // 2 if page_bytes else room * 7 // 8
        snapshots = min(for_snapshots // snapshot_bytes, _MOST_SNAPSHOTS) if snapshot_bytes else 0
        pages = (room - snapshots * snapshot_bytes) // (page_bytes + LISTED_PAGE)
        if not pages:
            break
        sized = replace(limits, ram_pages=min(pages, _MOST_PAGES), ram_snapshots=snapshots)
        listed = sized.ram_pages * LISTED_PAGE
        padded = listed + max(sum(ram_bytes(rank, sized) for rank in node) for node in nodes)
        if padded <= size:
            return sized
        room = pages * (page_bytes + LISTED_PAGE) + snapshots * snapshot_bytes - (padded - size)
    return limits


def ram_bytes(rank: RankNeeds, limits: Limits) -> int:
    """Return the bytes of one rank's pages and snapshots in RAM."""
    if not limits.ram_pages:
        return 0
    arena = Arena(torch.device("meta"))
    take_ram_rows(arena, rank.stores, limits)
    return arena.taken["prefix_cache"]


def _row_bytes(node: list[RankNeeds], per: str) -> int:
    return sum(store.row_bytes for rank in node for store in rank.stores if store.per == per)
