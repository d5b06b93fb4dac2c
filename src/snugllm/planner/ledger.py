"""Adding up memory. What cannot be derived is a named allowance, which the runtime checks at start-up."""

from typing import NamedTuple

from snugllm.planner.trace import Footprints, trace_memory
from snugllm.program.inputs import inputs_length
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.plan import Ledger, Limits
from snugllm.spec.sizes import MIB

_DRIVER = 1024 * MIB  # the CUDA context, library code, cuBLAS's workspace and the graphs' own nodes
_FRAGMENTATION = 128 * MIB  # and a quarter of the workspace
_GRAPH_SEGMENTS = 44 * MIB  # The graphs' pool grows in segments of 2 and 20 MiB.
_PROCESS = 512 * MIB  # what Python, the tokeniser and the server take beyond what they hold when probing


class Ledgers(NamedTuple):
    device: Ledger
    host: Ledger
    traced: Footprints


def add_up(model: ModelSpec, limits: Limits, machine: Machine, options: Options) -> Ledgers:
    traced = trace_memory(model, limits, machine.gpu)
    device = {
        "weights": traced.lasting["weights"],
        "kv_cache": traced.lasting["kv_cache"],
        "workspace": traced.step_peak,
        **traced.lasting,
        "fragmentation_allowance": _FRAGMENTATION + traced.step_peak // 4,
    }
    host = {
        "loading": 0 if options.load_format == "dummy" else traced.loading,
        "staging": 2 * 4 * inputs_length(limits),  # Pinned memory is rounded up to a power of two.
        "process_allowance": _PROCESS,
    }
    if machine.gpu is None:
        capacity, device, host = machine.host_memory, device | host, {}
    else:
        device |= {"graphs": 2 * traced.decode_peak + _GRAPH_SEGMENTS, "driver_allowance": _DRIVER}
        capacity = min(int(machine.gpu.memory * options.gpu_memory_utilization), machine.gpu.free_memory)
        if machine.gpu.unified:
            capacity, device, host = min(capacity, machine.host_memory), device | host, {}
    return Ledgers(Ledger(capacity, device), Ledger(machine.host_memory, {"experts": 0, **host}), traced)
