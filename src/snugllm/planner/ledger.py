"""The ledger adds up memory. What cannot be traced is a named allowance, which the engine checks at start-up."""

from collections import Counter
from dataclasses import dataclass, replace

from snugllm.kernels.launch import power_of_two
from snugllm.model.memory.arena import HOST_LINES, PINNED_LINES
from snugllm.planner.deployment import Deployment
from snugllm.planner.host_cache import LISTED_PAGE, default_size, ram_bytes, with_ram_rows
from snugllm.planner.plan import Ledger, fullest
from snugllm.planner.trace import MemoryTrace, RankNeeds, trace_memory
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Placement
from snugllm.spec.sizes import GIB, KIB, MIB, round_up

UNIFIED_SHARE = 0.8
"""Snug takes at most this much of a unified memory's total. Such machines hang when it is nearly full."""

_DRIVER = GIB  # the CUDA context, library code, cuBLAS's workspace and the allocator's small blocks
_COLLECTIVES = 1664 * MIB  # NCCL's code and channels, of which the largest reports are 1.6 GiB
_LIBRARY = 128 * MIB  # the code of FlashInfer or cuDNN, and what it allocates itself
_GRAPH_SEGMENTS = 44 * MIB  # The graphs' pool grows in segments of 2 and 20 MiB.
_GRAPH_LAYER = 128 * KIB  # what the driver keeps of one layer in one graph
_TRANSFER_BUFFER = 64 * MIB
_TRANSFER = 256 * MIB  # NIXL and UCX, in each memory
_LISTED_TENSOR = 2 * KIB  # what Python keeps of a tensor's name, header and place
_PROCESS = GIB  # a rank's Python, libraries and compiler
_GPU_PROCESS = 3 * GIB  # and the driver's
_LIBRARY_PROCESS = GIB
_SERVER = GIB  # its process, with the tokeniser
_ALWAYS_LISTED = {"experts": 0, "prefix_cache": 0}  # in the host's ledger


@dataclass(frozen=True)
class Arrangement:
    """An arrangement is one choice of limits and placement, with the memory that it takes."""

    limits: Limits
    placement: Placement
    trace: MemoryTrace
    devices: tuple[Ledger, ...]  # by rank
    host: Ledger  # of the fullest node

    @property
    def device(self) -> Ledger:
        return fullest(self.devices)

    @property
    def host_reads(self) -> int:
        """One token reads this many bytes of the first node's experts in RAM."""
        return sum(self.trace.ranks[rank].reads.host for rank in self.placement.ranks_on(0))

    @property
    def fits(self) -> bool:
        return self.device.spare >= 0 and self.host.spare >= 0


def add_up(deployment: Deployment, limits: Limits, placement: Placement, host_cache: int | None = None) -> Arrangement:
    """Each node's prefix cache in RAM gets `host_cache` bytes, or else those that the options ask for."""
    machine = deployment.machine
    trace = trace_memory(deployment.model, limits.without_ram_cache, placement, deployment.target)
    size = (deployment.options.host_cache or 0) if host_cache is None else host_cache
    limits = with_ram_rows(deployment, limits, _by_node(trace, placement), size)
    trace = replace(trace, ranks=tuple(_with_ram_cache(memory, limits) for memory in trace.ranks))
    capacity = _capacity(deployment)
    device_lines = [_device_lines(deployment, trace, memory) for memory in trace.ranks]
    host_lines = [_host_lines(deployment, memory, rank) for rank, memory in enumerate(trace.ranks)]
    if limits.ram_pages:
        host_lines[0]["prefix_cache"] = host_lines[0].get("prefix_cache", 0) + limits.ram_pages * LISTED_PAGE

    if machine.gpu is None or machine.gpu.unified:  # The device's memory is the host's.
        pooled = [Ledger(capacity, device | host) for device, host in zip(device_lines, host_lines, strict=True)]
        return Arrangement(limits, placement, trace, tuple(pooled), host=Ledger(machine.host_memory, _ALWAYS_LISTED))
    nodes = []
    for node in range(placement.nodes):
        lines = sum((Counter(host_lines[rank]) for rank in placement.ranks_on(node)), Counter())
        nodes.append(Ledger(machine.host_memory, {**_ALWAYS_LISTED, **lines}))
    devices = tuple(Ledger(capacity, lines) for lines in device_lines)
    return Arrangement(limits, placement, trace, devices, host=fullest(nodes))


def with_default_host_cache(deployment: Deployment, chosen: Arrangement) -> Arrangement:
    """Give a prefix cache some of the RAM that an arrangement leaves, unless the options size it."""
    if deployment.options.host_cache is not None or not chosen.fits:
        return chosen
    first_node = _by_node(chosen.trace, chosen.placement)[0]
    size = default_size(deployment, chosen.limits, first_node, chosen.host.spare - deployment.ram_for_others)
    return add_up(deployment, chosen.limits, chosen.placement, size) if size else chosen


def _by_node(trace: MemoryTrace, placement: Placement) -> list[list[RankNeeds]]:
    return [[trace.ranks[rank] for rank in placement.ranks_on(node)] for node in range(placement.nodes)]


def _with_ram_cache(memory: RankNeeds, limits: Limits) -> RankNeeds:
    """No launch or other line depends on its size, so a new size needs no new trace."""
    size = ram_bytes(memory, limits)
    return replace(memory, lasting={**memory.lasting, "prefix_cache": size}) if size else memory


def least_host_memory(deployment: Deployment) -> int:
    """Return the RAM that the first node's processes take in any arrangement. This needs no trace."""
    return sum(_process_allowance(deployment, rank) for rank in deployment.placement.ranks_on(0))


def _process_allowance(deployment: Deployment, rank: int) -> int:
    process = _GPU_PROCESS if deployment.machine.gpu else _PROCESS
    server = _SERVER if rank == 0 else 0
    return process + server


def _capacity(deployment: Deployment) -> int:
    """Return the bytes that one rank may hold on its device."""
    machine = deployment.machine
    gpu = machine.gpu
    if gpu is None:
        return machine.host_memory // len(deployment.placement.ranks_on(0))
    share = deployment.options.gpu_memory_utilization
    capacity = min(int(gpu.memory * share), gpu.free_memory)
    if not gpu.unified:
        return capacity
    usable = int(machine.host_memory * share)  # Other programs may hold much of the pool.
    return min(capacity, usable, int(gpu.memory * UNIFIED_SHARE))


def _device_lines(deployment: Deployment, trace: MemoryTrace, memory: RankNeeds) -> dict[str, int]:
    options = deployment.options
    lines = {"weights": 0, "kv_cache": 0, "workspace": memory.step_peak}
    lines |= {line: size for line, size in memory.lasting.items() if line not in HOST_LINES}
    if trace.buckets.graphed:
        graph_layers = len(trace.buckets.graphed) * len(deployment.model.layers)
        lines["graphs"] = 2 * memory.graph_peak + _GRAPH_SEGMENTS + graph_layers * _GRAPH_LAYER
    # The allocator leaves gaps among the other tensors, so the largest needs room beyond them all.
    lines["fragmentation_allowance"] = memory.largest_tensor
    if deployment.machine.gpu:
        lines["driver_allowance"] = _DRIVER
        if deployment.placement.ranks > 1:
            lines["collectives_allowance"] = _COLLECTIVES
    if memory.libraries:
        lines["library_allowance"] = memory.libraries * _LIBRARY
    if options.role != "both":
        lines["transfer_allowance"] = _TRANSFER
    if options.role == "decode":  # Each peer has an equal part, which holds a row of any of its stores.
        peers = len(options.peers) or 1
        largest_row = max((store.whole_row_bytes for store in memory.stores), default=0)
        lines["kv_transfer"] = peers * round_up(max(largest_row, _TRANSFER_BUFFER // peers), KIB)
    return lines


def _host_lines(deployment: Deployment, memory: RankNeeds, rank: int) -> dict[str, int]:
    options = deployment.options
    lines = {}
    for line in HOST_LINES:
        if line in memory.lasting:
            size = memory.lasting[line]
            lines[line] = power_of_two(size, most=2**62) if line in PINNED_LINES else size
    lines["loading"] = 0 if options.load_format == "dummy" else memory.loading + memory.expert_tensors * _LISTED_TENSOR
    lines["process_allowance"] = _process_allowance(deployment, rank) + memory.libraries * _LIBRARY_PROCESS
    if options.role != "both":
        lines["transfer_allowance"] = _TRANSFER
    return lines
