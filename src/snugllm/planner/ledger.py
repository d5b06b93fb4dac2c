"""Adding up memory. What cannot be derived is a named allowance, which the runtime checks at start-up."""

import math
from collections import Counter
from dataclasses import dataclass

from snugllm.kernels.launch import power_of_two
from snugllm.model.memory.arena import HOST_LINES
from snugllm.planner.graphs import plan_graphs
from snugllm.planner.plan import Ledger, fullest
from snugllm.planner.ranks import stand_ins
from snugllm.planner.trace import Footprints, trace_memory
from snugllm.spec.formats import ITEM_SIZE
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.placement import Placement
from snugllm.spec.sizes import GIB, KIB, MIB, round_up
from snugllm.spec.step import PAGE_SIZE

UNIFIED_SHARE = 0.8
"""The most that Snug takes of a unified memory's total. Such machines hang when it is nearly full."""

_DRIVER = GIB  # the CUDA context, library code, cuBLAS's workspace and the allocator's small blocks
_COLLECTIVES = 1664 * MIB  # NCCL's code and channels, of which the largest reports are 1.6 GiB
_LIBRARY = 128 * MIB  # the code of FlashInfer or cuDNN, and what it allocates itself
_GRAPH_SEGMENTS = 44 * MIB  # The graphs' pool grows in segments of 2 and 20 MiB.
_GRAPH_LAYER = 128 * KIB  # what the driver keeps of one layer in one graph
_TRANSFER_BUFFER = 64 * MIB
_TRANSFER = 256 * MIB  # NIXL and UCX, in each memory
_PROCESS = GIB  # a rank's Python, libraries and compiler
_GPU_PROCESS = 3 * GIB  # and the driver's
_LIBRARY_PROCESS = GIB
_SERVER = GIB  # its process, with the tokeniser


@dataclass(frozen=True)
class Ledgers:
    """Both are by rank."""

    devices: tuple[Ledger, ...]
    traced: tuple[Footprints, ...]
    host: Ledger  # of the fullest node

    @property
    def device(self) -> Ledger:
        return fullest(self.devices)

    @property
    def fits(self) -> bool:
        return self.device.spare >= 0 and self.host.spare >= 0


def add_up(model: ModelSpec, limits: Limits, placement: Placement, machine: Machine, options: Options) -> Ledgers:
    shards, gpu, neighbours = stand_ins(model, placement), machine.gpu, len(placement.ranks_on(0))
    graphs = plan_graphs(model, limits, placement, gpu, options.role)
    by_shard = {shard: trace_memory(model, limits, gpu, shard, graphs.mixed[-1:]) for shard in dict.fromkeys(shards)}
    traced = tuple(by_shard[shard] for shard in shards)
    graph_layers = len(graphs.shapes) * len(model.layers)
    devices = [_device_lines(each, placement, machine, graph_layers) for each in traced]
    hosts = [_host_lines(each, limits, options) for each in traced]
    for rank, lines in enumerate(hosts):
        lines["process_allowance"] = (_GPU_PROCESS if gpu else _PROCESS) + (rank == 0) * _SERVER
        if libraries := traced[rank].libraries:
            lines["process_allowance"] += libraries * _LIBRARY_PROCESS
            devices[rank]["library_allowance"] = libraries * _LIBRARY
        if options.role != "both":
            lines["transfer_allowance"] = devices[rank]["transfer_allowance"] = _TRANSFER
        if options.role == "decode":
            devices[rank]["kv_transfer"] = _transfer_buffer(model, options)

    capacity = _capacity(machine, options, neighbours)
    if gpu is None or gpu.unified:  # one pool
        pooled = tuple(Ledger(capacity, device | host) for device, host in zip(devices, hosts, strict=True))
        return Ledgers(pooled, traced, Ledger(machine.host_memory, {"experts": 0}))
    nodes = [sum((Counter(hosts[rank]) for rank in placement.ranks_on(n)), Counter()) for n in range(placement.nodes)]
    host = fullest(Ledger(machine.host_memory, {"experts": 0, **lines}) for lines in nodes)
    return Ledgers(tuple(Ledger(capacity, device) for device in devices), traced, host)


def _capacity(machine: Machine, options: Options, neighbours: int) -> int:
    """The bytes that one rank may hold on its device, where `neighbours` ranks share the node."""
    gpu = machine.gpu
    if gpu is None:
        return machine.host_memory // neighbours
    capacity = min(int(gpu.memory * options.gpu_memory_utilization), gpu.free_memory)
    if not gpu.unified:
        return capacity
    usable = int(machine.host_memory * options.gpu_memory_utilization)  # Other programs may hold much of the pool.
    return min(capacity, usable, int(gpu.memory * UNIFIED_SHARE))


def _device_lines(traced: Footprints, placement: Placement, machine: Machine, graph_layers: int) -> dict[str, int]:
    lines = {"weights": 0, "kv_cache": 0, "workspace": traced.step_peak}
    lines |= {line: size for line, size in traced.lasting.items() if line not in HOST_LINES}
    if graph_layers:
        lines["graphs"] = 2 * traced.graph_peak + _GRAPH_SEGMENTS + graph_layers * _GRAPH_LAYER
    # The allocator leaves gaps among the other tensors, so the largest needs room beyond them all.
    lines["fragmentation_allowance"] = traced.largest_tensor
    if machine.gpu:
        lines["driver_allowance"] = _DRIVER
    if machine.gpu and placement.ranks > 1:
        lines["collectives_allowance"] = _COLLECTIVES
    return lines


def _transfer_buffer(model: ModelSpec, options: Options) -> int:
    """Each peer has an equal part, which holds at least one layer's page."""
    items = max(math.prod(layer.attention.page_shape(PAGE_SIZE)) for layer in model.layers)
    peers = len(options.peers) or 1
    return peers * round_up(max(items * ITEM_SIZE[model.cache_dtype], _TRANSFER_BUFFER // peers), KIB)


def _host_lines(traced: Footprints, limits: Limits, options: Options) -> dict[str, int]:
    """torch rounds what it pins up to a power of two. Experts are pinned otherwise."""
    lines = {}
    if "experts" in traced.lasting:
        lines["experts"] = traced.lasting["experts"]
        lines["mailbox"] = power_of_two(traced.lasting["mailbox"])
        lines["expert_workspace"] = traced.lasting["expert_workspace"]
    lines["loading"] = 0 if options.load_format == "dummy" else traced.loading
    lines["staging"] = power_of_two(traced.lasting["staging"])
    return lines
